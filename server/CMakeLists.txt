fargpu_library(fargpu_handover SOURCES gpu_place.cpp handover.cpp USES fargpu_admission fargpu_transport)

add_subdirectory(daemon)
add_subdirectory(worker)
