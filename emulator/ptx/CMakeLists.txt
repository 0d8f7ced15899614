fargpu_library(
  fargpu_ptx
  SOURCES collective.cpp compare.cpp control.cpp convert.cpp decoder.cpp declaration.cpp externs.cpp float_format.cpp
          floating.cpp integer.cpp lexer.cpp memory.cpp parser.cpp printf.cpp program.cpp scheduler.cpp special.cpp
  USES fargpu_common)
# Each PTX operation rounds once, so the host must not fuse two of them.
target_compile_options(fargpu_ptx PRIVATE -ffp-contract=off -fno-math-errno)
# Each family of instructions names its own modifiers.
set_source_files_properties(floating.cpp integer.cpp memory.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(fargpu_ptx PRIVATE linkage.cpp)
target_sources(fargpu_ptx PRIVATE cluster.cpp device_runtime.cpp)
target_sources(fargpu_ptx PRIVATE texture.cpp)
set_source_files_properties(texture.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
