add_subdirectory(ptx)

file(STRINGS ${CUDA_ROOT}/include/cuda.h result_names REGEX "^ +CUDA_(SUCCESS|ERROR_[A-Z0-9_]+) += ")
list(TRANSFORM result_names REPLACE "^ +([A-Z0-9_]+).*" "{\\1, \"\\1\"},")
list(JOIN result_names "\n" result_names)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/emulator/result_names.inc CONTENT "${result_names}\n")

add_library(fargpu_emulator SHARED
  address_space.cpp call.cpp capture.cpp console.cpp context.cpp copy.cpp device.cpp device_attributes.cpp event.cpp
  function.cpp graph.cpp graph_exec.cpp host_function.cpp image.cpp launch.cpp memory.cpp memset.cpp module.cpp nvml.cpp
  pointer.cpp pool.cpp queue.cpp stream.cpp stream_values.cpp tensor_map.cpp user_object.cpp virtual_memory.cpp)
target_sources(fargpu_emulator PRIVATE array.cpp error_log.cpp green_context.cpp texture.cpp)
target_sources(fargpu_emulator PRIVATE advice.cpp)
target_link_libraries(fargpu_emulator PRIVATE fargpu_ptx fargpu_common cuda_headers nvml_headers ${ZSTD_LIBRARY})
target_sources(fargpu_emulator PRIVATE ipc.cpp low_addresses.cpp segment.cpp)
# exports.map decides what is visible. The library never unloads, because stream threads outlive their streams.
target_compile_options(fargpu_emulator PRIVATE -fno-semantic-interposition)
# A C caller may pass any number as an enum, and it is this library that checks them.
target_compile_options(fargpu_emulator PRIVATE -fno-sanitize=enum)
target_link_options(fargpu_emulator PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-Bsymbolic LINKER:-z,nodelete)
set_target_properties(fargpu_emulator PROPERTIES
  OUTPUT_NAME fargpu-emulator
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fargpu
  CXX_VISIBILITY_PRESET default
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

target_sources(fargpu_emulator PRIVATE stuck_bit.cpp)
find_library(LZ4_LIBRARY liblz4.a REQUIRED)
target_sources(fargpu_emulator PRIVATE linker.cpp profiler.cpp)
target_link_libraries(fargpu_emulator PRIVATE ${LZ4_LIBRARY})
target_sources(fargpu_emulator PRIVATE graph_memory.cpp graph_nodes.cpp)

add_subdirectory(libraries)
