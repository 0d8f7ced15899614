target_sources(fargpu_tool PRIVATE command.cpp findings.cpp options.cpp present.cpp tune.cpp)
target_link_libraries(fargpu_tool PRIVATE fargpu_output cuda_headers)

add_executable(fargpu_meter copier.cpp meter.cpp)
target_link_libraries(fargpu_meter PRIVATE fargpu_protocol fargpu_shim_library)
# An RPATH, unlike a RUNPATH, comes before any NVIDIA driver in LD_LIBRARY_PATH.
target_link_options(fargpu_meter PRIVATE LINKER:--disable-new-dtags)
set_target_properties(fargpu_meter PROPERTIES
  OUTPUT_NAME fargpu-meter
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fargpu)
