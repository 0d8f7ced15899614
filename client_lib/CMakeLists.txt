fargpu_library(fargpu_client_admission SOURCES admission.cpp leasing.cpp USES fargpu_admission fargpu_transport)

set_source_files_properties(${DRIVER_GENERATED}/driver_remote.cpp PROPERTIES GENERATED ON COMPILE_OPTIONS -Wno-psabi)
fargpu_library(fargpu_client
  SOURCES call.cpp call_queue.cpp client.cpp code.cpp connect.cpp contexts.cpp copy.cpp device_regions.cpp downloads.cpp
          host_functions.cpp host_memory.cpp image.cpp lane_picker.cpp memory_map.cpp request.cpp session.cpp
          uploads.cpp visible_devices.cpp waits.cpp ${DRIVER_GENERATED}/driver_remote.cpp
  USES fargpu_client_admission fargpu_protocol)
target_sources(fargpu_client PRIVATE jit.cpp)
target_sources(fargpu_client PRIVATE driver_callbacks.cpp offered_calls.cpp)
target_sources(fargpu_client PRIVATE managed_memory.cpp mirror.cpp shared_memory.cpp)
target_sources(fargpu_client PRIVATE graphs.cpp)
target_sources(fargpu_client PRIVATE crossing.cpp paths.cpp share_descriptors.cpp signals.cpp)
