foreach(name IN ITEMS gemv cmeans gaussian_mixture)
  fargpu_cuda_program(example_${name} OUTPUT ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name} SOURCES ${name}.cu FLAGS -O3
    DEPENDS crew.h points.h splitter.h study.h ../check.h ../options.h ../warp_sum.h)
  add_dependencies(examples example_${name})
endforeach()
