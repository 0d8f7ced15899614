set_source_files_properties(${DRIVER_GENERATED}/driver_handlers.cpp PROPERTIES GENERATED ON COMPILE_OPTIONS -Wno-psabi)
fargpu_library(fargpu_worker_parts
  SOURCES address_fence.cpp blocks.cpp box_copy.cpp call.cpp code_calls.cpp copy_calls.cpp copy_pipeline.cpp
          copy_progress.cpp device_regions.cpp dispatcher.cpp driver.cpp event_watch.cpp graph_copies.cpp handles.cpp host_functions.cpp
          image_cache.cpp outbox.cpp output_relay.cpp session_calls.cpp staging.cpp stream_calls.cpp worker.cpp
          helper_streams.cpp probe_calls.cpp ${DRIVER_GENERATED}/driver_handlers.cpp
  USES fargpu_protocol fargpu_admission fargpu_transport)
target_sources(fargpu_worker_parts PRIVATE managed_reader.cpp replica_calls.cpp replica_pages.cpp replicas.cpp)
target_sources(fargpu_worker_parts PRIVATE graph_calls.cpp)
add_subdirectory(libraries)

target_link_libraries(fargpu_worker_parts PUBLIC fargpu_tenancy)
add_executable(fargpu_worker main.cpp spare.cpp)
target_link_libraries(fargpu_worker PRIVATE fargpu_worker_parts fargpu_event_log fargpu_handover)
set_target_properties(fargpu_worker PROPERTIES
  OUTPUT_NAME fargpu-worker
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fargpu)

target_sources(fargpu_worker_parts PRIVATE framework_calls.cpp nvml_calls.cpp)
target_link_libraries(fargpu_worker_parts PUBLIC fargpu_nvml_protocol)
target_sources(fargpu_worker_parts PRIVATE image_bounds.cpp jit_options.cpp linker_calls.cpp)
target_sources(fargpu_worker_parts PRIVATE array_calls.cpp array_places.cpp resource_calls.cpp)

target_sources(fargpu_worker_parts PRIVATE counters.cpp path_end.cpp peer_calls.cpp share_desk.cpp sharing_calls.cpp)
target_link_libraries(fargpu_worker_parts PUBLIC fargpu_handover)
target_sources(fargpu_worker_parts PRIVATE
  quota/account.cpp quota/context_memory.cpp quota/device_memory.cpp quota/quota.cpp quota/scrub.cpp)
