# The fuzzers are part of the build with AddressSanitizer, and use its objects.
# Other builds only have their compile commands, for clang-tidy.
if(FARGPU_SANITIZE MATCHES address)
  set(fuzzing ON)
  file(GLOB clang_runtimes /usr/lib/llvm-*/lib/clang/*/lib/linux)
  find_library(LIBFUZZER libclang_rt.fuzzer_no_main-x86_64.a REQUIRED PATHS ${clang_runtimes})
endif()

fargpu_library(fargpu_coverage SOURCES coverage.cpp)
target_link_options(fargpu_coverage INTERFACE LINKER:--wrap=__sanitizer_cov_trace_pc)

# instrument(KINDS TARGET...)
function(instrument kinds)
  if(NOT fuzzing)
    return()
  endif()
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE -fsanitize-coverage=${kinds})
    target_link_libraries(${target} PRIVATE fargpu_coverage)
  endforeach()
endfunction()
instrument(trace-pc,trace-cmp fargpu_admission fargpu_elf fargpu_protocol)
instrument(trace-pc fargpu_daemon_parts fargpu_worker_parts)

fargpu_library(fargpu_fuzz_main SOURCES main.cpp USES fargpu_test_support fargpu_coverage ${LIBFUZZER})
add_custom_target(fuzzers)

# fargpu_fuzzer(NAME RUNS n [ENVIRONMENT setting] SOURCES ... USES ...): the program fuzz_NAME, and a test of so many runs.
function(fargpu_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RUNS;ENVIRONMENT" "SOURCES;USES")
  add_executable(fuzz_${name} ${arg_SOURCES})
  set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/bin)
  target_link_libraries(fuzz_${name} PRIVATE fargpu_fuzz_main ${arg_USES})
  add_dependencies(fuzzers fuzz_${name})
  if(fuzzing)
    add_dependencies(core_tests fuzzers)
    add_test(NAME Fuzz.${name} COMMAND fuzz_${name} -seed=1 -runs=${arg_RUNS})
    set_tests_properties(Fuzz.${name} PROPERTIES LABELS core TIMEOUT 300 ENVIRONMENT "${arg_ENVIRONMENT}")
  endif()
endfunction()

fargpu_fuzzer(frames RUNS 4000 SOURCES frames.cpp USES fargpu_protocol)

add_library(fuzz_elf_seed MODULE elf_seed.c)
set_target_properties(fuzz_elf_seed PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} UNITY_BUILD OFF)
target_compile_options(fuzz_elf_seed PRIVATE -O0 -g0 -fno-sanitize=all -fno-asynchronous-unwind-tables)
target_link_options(fuzz_elf_seed PRIVATE -nostdlib -fno-sanitize=all
  LINKER:-z,noseparate-code,-z,norelro,-rpath=$ORIGIN,-soname=libseed.so,--no-as-needed,-lm)
fargpu_fuzzer(elf RUNS 20000 SOURCES elf.cpp ${PROJECT_SOURCE_DIR}/tools/check/object.cpp USES fargpu_elf)
add_dependencies(fuzz_elf fuzz_elf_seed)
instrument(trace-pc,trace-cmp fuzz_frames fuzz_elf)

# The daemon looks for these two beside its own program.
find_program(TRUE_PROGRAM true REQUIRED)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib/fargpu)
foreach(part fargpu-worker libfargpu-emulator.so)
  file(CREATE_LINK ${TRUE_PROGRAM} ${CMAKE_CURRENT_BINARY_DIR}/lib/fargpu/${part} SYMBOLIC)
endforeach()
fargpu_fuzzer(handshake RUNS 700 SOURCES handshake.cpp USES fargpu_daemon_parts)

set(cases hand_made_nodes_run_in_graph_order bad_copies_of_arrays_fail_at_once_and_do_no_harm
          cpu_and_kernels_take_turns_in_shared_memory the_linker_joins_data_and_files a_batch_copies_each_way)
list(JOIN cases " " cases)
fargpu_fuzzer(dispatch RUNS 60 ENVIRONMENT FUZZ_CASES=${cases}
  SOURCES dispatch.cpp memory_link.cpp mutator.cpp player.cpp recorded_sessions.cpp script.cpp USES fargpu_worker_parts)
target_link_options(fuzz_dispatch PRIVATE LINKER:--export-dynamic-symbol=shmat)
add_dependencies(fuzzers cases_program fargpud fargpu_emulator fargpu_worker)
