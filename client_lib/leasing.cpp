#include "client_lib/leasing.h"

#include <unistd.h>

#include <algorithm>

#include "common/lease_settings.h"

namespace fargpu {
namespace {

// A process may have two sessions on one GPU, and they must not shut each other out.
std::string own_lease_name() {
  static const Digest own = random_secret();
  return to_hex(hmac_sha256(own, bytes_of(::getpid())));
}

}  // namespace

admission::Errand make_errand(admission::Errand::Kind kind, const ServerAddress& server,
                              const std::vector<DeviceSource>& sources, const std::string& lease_name) {
  admission::Errand errand{.kind = kind};
  for (const DeviceSource& source : sources) {
    if (source.server != server) continue;
    if (!source.gpu) errand.flags |= admission::Errand::kWholeServer;
    if (source.gpu && *source.gpu < admission::kMostGpus) errand.gpus |= admission::gpu_bit(*source.gpu);
    errand.highest_gpu = std::max<uint32_t>(errand.highest_gpu, source.gpu.value_or(0));
  }
  if (errand.gpus == 0) errand.flags |= admission::Errand::kWholeServer;
  static_assert(kLongestLeaseName < sizeof errand.lease);
  lease_name.copy(errand.lease.data(), kLongestLeaseName);
  return errand;
}

Admitted open_leased_session(admission::Errand::Kind kind, const ServerAddress& server, const ClientSettings& settings,
                             uint64_t window_top) {
  const bool watches = kind == admission::Errand::kWatch;
  LeaseSettings lease;
  try {
    lease = client_lease();
    if (watches) lease = {.name = lease.name};
    if (lease.exclusive && lease.name.empty()) lease.name = own_lease_name();
  } catch (const Error& error) {
    throw AdmissionError(Refusal::kUnreachable, error.what());
  }
  admission::Errand errand = make_errand(kind, server, settings.sources, lease.name);
  errand.wait_ms = lease.wait.count();
  errand.window_top = window_top;
  if (lease.exclusive) errand.flags |= admission::Errand::kExclusive;
  Admitted admitted = open_session(server, settings, admission::Annex().put(admission::kErrandField, errand),
                                   kDialPatience, lease.wait);
  if (!admitted.reply && !watches && !lease.name.empty()) {
    admitted.link->close();
    admitted.dialer->fail(Refusal::kVersion,
                          "it is too old for leases; upgrade it, or unset FARGPU_LEASE and FARGPU_LEASE_NAME");
  }
  return admitted;
}

}  // namespace fargpu
