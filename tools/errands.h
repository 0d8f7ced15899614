// Questions for a daemon itself, which start no worker.
#pragma once

#include <string>
#include <vector>

#include "common/command_line.h"
#include "common/settings.h"
#include "protocol/admission/errand.h"

namespace fargpu::tools {

class Daemons {
 public:
  static std::vector<Option> options();
  // With no server list, the daemon at the usual port of this node. Throws Error.
  explicit Daemons(const Arguments& arguments);

  const std::vector<DeviceSource>& sources() const { return sources_; }
  // Each once, in the list's order.
  const std::vector<ServerAddress>& servers() const { return servers_; }
  // Throws AdmissionError.
  admission::Annex ask(const ServerAddress& server, const admission::Errand& errand) const;

 private:
  std::vector<DeviceSource> sources_;
  std::vector<ServerAddress> servers_;
  std::string key_file_;
};

}  // namespace fargpu::tools
