target_sources(fargpu_tool PRIVATE command.cpp options.cpp)

# PTX for the oldest architecture of CUDA 13, so that the server's driver compiles it for any GPU.
set(kernels ${CMAKE_CURRENT_BINARY_DIR}/memtest_kernels.inc)
add_custom_command(
  OUTPUT ${kernels}
  COMMAND ${NVCC} -std=c++17 -I${PROJECT_SOURCE_DIR} -ptx -arch=compute_75 ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o kernels.ptx
  COMMAND sed -e "1i R\"ptx(" -e "$a )ptx\"" kernels.ptx > ${kernels}
  DEPENDS kernels.cu pattern.h
  VERBATIM)

add_executable(fargpu_memtest bench.cpp main.cpp options.cpp patterns.cpp ${kernels})
target_include_directories(fargpu_memtest PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(fargpu_memtest PRIVATE fargpu_command_line fargpu_output fargpu_protocol fargpu_shim_library)
target_link_options(fargpu_memtest PRIVATE LINKER:--disable-new-dtags)
set_target_properties(fargpu_memtest PROPERTIES
  OUTPUT_NAME fargpu-memtest
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fargpu)
