fargpu_library(
  fargpu_ptx
  SOURCES cluster.cpp collective.cpp compare.cpp control.cpp convert.cpp declaration.cpp decoder.cpp device_runtime.cpp
          externs.cpp float_format.cpp floating.cpp integer.cpp lexer.cpp linkage.cpp memory.cpp parser.cpp printf.cpp
          program.cpp scheduler.cpp special.cpp texture.cpp
  USES fargpu_common)
# Each PTX operation rounds once, so the host must not fuse two of them.
target_compile_options(fargpu_ptx PRIVATE -ffp-contract=off -fno-math-errno)
# Each family of instructions names its own modifiers.
set_source_files_properties(floating.cpp integer.cpp memory.cpp texture.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
