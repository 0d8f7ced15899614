add_custom_target(examples)
foreach(name IN ITEMS vector_add matrix_product pipeline)
  fargpu_cuda_program(example_${name}
    OUTPUT ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name} SOURCES ${name}.cu FLAGS -O2 DEPENDS check.h)
  add_dependencies(examples example_${name})
endforeach()
add_subdirectory(nas)
add_subdirectory(split)
