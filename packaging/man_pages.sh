#!/usr/bin/env bash
# man_pages.sh BIN FOLDER: writes a page for each command into FOLDER, from the command's help.
set -euo pipefail
bin=$1 folder=$2
mkdir -p "$folder/man1" "$folder/man8"

# page SECTION PROGRAM [COMMAND]
page() {
  local help="${3:-} --help" name=$2${3:+-$3} summary
  summary=$("$bin/$2" ${3:+"$3"} --help | sed -n 1p)
  help2man --no-info --section="$1" --name="$summary" --help-option="$help" "$bin/$2" |
    sed -E "s/^\.TH [A-Z]+/.TH ${name^^}/; s/^$2 \\\\- /$name \\\\- /" | gzip -9n >"$folder/man$1/$name.$1.gz"
}

page 8 fargpud
page 1 fargpu
for command in $("$bin/fargpu" --help | sed -nE '/^Commands:/,/^$/s/^  ([a-z]+).*/\1/p'); do page 1 fargpu "$command"; done
