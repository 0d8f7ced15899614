fargpu_library(fargpu_worker_libraries
  SOURCES calls.cpp invocation.cpp loading.cpp objects.cpp variables.cpp
  USES fargpu_worker_parts)
fargpu_library_sources(fargpu_worker_libraries worker_tables.cpp)
target_link_libraries(fargpu_worker_parts PRIVATE fargpu_worker_libraries)
