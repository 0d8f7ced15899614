#include "client_lib/admission.h"

#include <algorithm>

#include "common/site_settings.h"
#include "protocol/admission/errand.h"
#include "protocol/admission/first_gpu.h"
#include "transport/negotiation.h"
#include "transport/socket.h"

namespace fargpu {

Admitted open_session(const ServerAddress& server, const ClientSettings& settings, const admission::Annex& petition,
                      std::chrono::milliseconds patience, std::chrono::milliseconds wait) {
  const auto dialer = std::make_shared<admission::Dialer>(
      server, settings.key_file, admission::LinkPolicy{admission::TlsChoice::kNever, 0}, patience);
  try {
    const SiteSettings site = client_site();
    const auto source = std::ranges::find(settings.sources, server, &DeviceSource::server);
    admission::Dialled first = dialer->open(petition, wait);
    if (const auto why = first.reply ? first.reply->find_text(admission::kNoGpuField) : std::nullopt) {
      throw AdmissionError(Refusal::kNoGpu, printable(text("the server {} {}", to_string(server), *why)));
    }
    const int gpu =
        source != settings.sources.end() && source->gpu ? admission::ordinal_of(first.reply, *source->gpu) : 0;
    transport::send_all(first.socket.get(), bytes_of(admission::FirstGpu{gpu}));
    auto link = transport::connect(
        std::move(first.socket), [&dialer] { return dialer->join().socket; },
        {.transport = settings.transport,
         .stripes = settings.stripes,
         .site = {
             .rdma_devices = site.rdma_devices, .gid_index = site.gid_index, .shm_directory = site.shm_directory}});
    return {std::move(link), std::move(first.reply), dialer};
  } catch (const AdmissionError&) {
    throw;
  } catch (const std::exception& error) {
    dialer->fail(Refusal::kUnreachable, error.what());
  }
}

}  // namespace fargpu
