target_sources(fargpu_tool PRIVATE command.cpp options.cpp)

# PTX for the oldest architecture of CUDA 13, so that the server's driver compiles it for any GPU.
set(kernels ${CMAKE_CURRENT_BINARY_DIR}/memtest_kernels.inc)
add_custom_command(
  OUTPUT ${kernels}
  COMMAND ${NVCC} -std=c++17 -I${PROJECT_SOURCE_DIR} -ptx -arch=compute_75 ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o kernels.ptx
  COMMAND sed -e "1i R\"ptx(" -e "$a )ptx\"" kernels.ptx > ${kernels}
  DEPENDS kernels.cu pattern.h
  VERBATIM)

fargpu_cuda_helper(fargpu_memtest OUTPUT_NAME fargpu-memtest
  SOURCES bench.cpp main.cpp options.cpp patterns.cpp ${kernels}
  USES fargpu_command_line fargpu_output)
target_include_directories(fargpu_memtest PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
