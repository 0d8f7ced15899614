// The virtual memory API. The map follows it, so that copies to mapped memory can be queued.
#include "driver_calls.h"
#include "interceptors/driver/entry.h"
#include "interceptors/driver/memory.h"

namespace fargpu::client::intercept {

CUresult cuMemAddressReserve(Call& call, CUdeviceptr* ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
  if (ptr == nullptr) return CUDA_ERROR_INVALID_VALUE;
  Client& client = call.client;
  Server* server = client.memory.claimant(addr);
  if (server == nullptr) server = call.top() != nullptr ? &call.top()->server() : client.devices.front().server;
  // The wanted address is only a hint, so one that is in use here is dropped.
  if (addr % (4 * kKiB) == 0 && addr != 0 && !client.memory.claim(*server, addr, size)) addr = 0;
  CUdeviceptr address = 0;
  FARGPU_TRY(remote::cuMemAddressReserve(call, &address, size, alignment, addr, flags));
  const CUresult status = claim_addresses(call, *server, address, size);
  if (status == CUDA_SUCCESS) return give(ptr, address);
  call.hints = {.server = server, .disputed = true};
  remote::cuMemAddressFree(call, address, size);
  return status;
}

CUresult cuMemMap(Call& call, CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  FARGPU_TRY(remote::cuMemMap(call, ptr, size, offset, handle, flags));
  call.client.memory.add({ptr, size, Allocation::Kind::kMapped, nullptr, nullptr, 0, false});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(Call& call, CUdeviceptr ptr, size_t size) {
  MemoryMap& memory = call.client.memory;
  std::vector<Allocation> mappings;
  memory.for_each_in(ptr, size, [&](const Allocation& allocation) {
    if (allocation.kind == Allocation::Kind::kMapped) mappings.push_back(allocation);
  });
  for (const Allocation& mapping : mappings) memory.take(mapping.base);
  const CUresult status = remote::cuMemUnmap(call, ptr, size);
  if (status != CUDA_SUCCESS) {
    for (const Allocation& mapping : mappings) memory.add(mapping);
  }
  return status;
}

CUresult cuMemSetAccess(Call& call, CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  FARGPU_TRY(remote::cuMemSetAccess(call, ptr, size, desc, count));
  bool writable = count != 0;
  for (const CUmemAccessDesc& access : std::span(desc, count)) {
    writable = writable && access.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }
  call.client.memory.for_each_in(ptr, size, [&](Allocation& allocation) {
    if (allocation.kind == Allocation::Kind::kMapped) allocation.trusted = writable && allocation.end() - ptr <= size;
  });
  return CUDA_SUCCESS;
}

}  // namespace fargpu::client::intercept
