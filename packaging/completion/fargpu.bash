# shellcheck shell=bash
# Completes fargpu and fargpud from their own help. Where it offers nothing, the shell offers files.

_fargpu() {
  local word=${COMP_WORDS[COMP_CWORD]} command=("${COMP_WORDS[0]}") words='' before
  for before in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do [[ $before != -- ]] || return 0; done
  if [[ ${command[0]##*/} == fargpu ]] && ((COMP_CWORD > 1)); then command+=("${COMP_WORDS[1]}"); fi
  if [[ $word == -* ]]; then
    words=$("${command[@]}" --help 2>/dev/null | sed -nE 's/^  (-h,)?(--[a-z-]+).*/\2/p')
  elif ((COMP_CWORD == 1)); then
    words=$("${command[@]}" --help 2>/dev/null | sed -nE '/^Commands:/,/^$/s/^  ([a-z]+).*/\1/p')
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _fargpu fargpu fargpud
