#include "tools/errands.h"

#include <algorithm>

#include "client_lib/admission.h"
#include "common/server_list.h"
#include "tools/server_options.h"

namespace fargpu::tools {
namespace {

constexpr VariableOption kErrandServers{"--servers", "LIST", variables::kServers};
constexpr VariableOption kErrandKeyFile{"--key-file", "FILE", variables::kKeyFile};

}  // namespace

std::vector<Option> Daemons::options() { return {kErrandServers.option(), kErrandKeyFile.option()}; }

Daemons::Daemons(const Arguments& arguments) {
  if (const std::optional<Input> list = arguments.find(kErrandServers.option())) {
    sources_ = parse_server_list(*list);
    if (sources_.empty()) list->reject("it names no server; write HOST[:PORT][/GPU],...");
  } else {
    sources_ = client_settings().sources;
  }
  if (sources_.empty()) sources_.push_back({{"127.0.0.1"}});
  for (const DeviceSource& source : sources_) {
    if (std::ranges::count(servers_, source.server) == 0) servers_.push_back(source.server);
  }
  if (const std::optional<Input> key_file = kErrandKeyFile.find(arguments)) {
    key_file_ = key_file->path();
    Key::load(key_file_);
  }
}

admission::Annex Daemons::ask(const ServerAddress& server, const admission::Errand& errand) const {
  admission::Dialer dialer(server, key_file_, {}, kDialPatience);
  const std::optional<admission::Annex> reply =
      dialer.open(admission::Annex().put(admission::kErrandField, errand), std::chrono::milliseconds(errand.wait_ms))
          .reply;
  if (!reply) {
    dialer.fail(Refusal::kVersion, text("it is too old for {}; upgrade it",
                                        errand.kind == admission::Errand::kStatus ? "`fargpu status`" : "leases"));
  }
  if (const auto why = reply->find_text(admission::kNoGpuField)) dialer.fail(Refusal::kNoGpu, "it " + *why);
  return *reply;
}

}  // namespace fargpu::tools
