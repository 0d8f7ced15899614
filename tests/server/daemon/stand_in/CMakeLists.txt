# What the daemon and the launcher start, reduced to what their tests need to see.
add_executable(stand_in_worker worker.cpp)
target_link_libraries(stand_in_worker PRIVATE fargpu_handover fargpu_tenancy)

# It is loaded into the system's programs, which have no sanitizer runtime.
add_library(stand_in_library SHARED library.c)
target_compile_options(stand_in_library PRIVATE -fno-sanitize=all)
target_link_options(stand_in_library PRIVATE -fno-sanitize=all)

set_target_properties(stand_in_worker stand_in_library PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

fargpu_library(fargpu_stand_in SOURCES stand_in.cpp USES fargpu_client_admission fargpu_test_support)
add_dependencies(fargpu_stand_in fargpud fargpu_tool stand_in_library stand_in_worker)
