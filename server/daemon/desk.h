#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "protocol/admission/errand.h"
#include "protocol/admission/handshake.h"
#include "server/daemon/sessions.h"
#include "server/daemon/tenants.h"

namespace fargpu::daemon {

struct Decision {
  admission::Answer answer = admission::Answer::kAnswered;
  const Session* session = nullptr;  // Whose worker gets the connection.
  admission::Annex reply;
  std::string reason;  // For the log, if it is a refusal.
  // For how long after the errand came a refusal is not final, since what is in its way may end.
  std::chrono::milliseconds patience{0};
  std::optional<Lease> claim;  // The exclusive lease that it waits for.
};

// Decides what a caller that has proved its key gets. It has no input or output of its own.
class Desk {
 public:
  // Throws Error.
  explicit Desk(Config config);

  const Config& config() const { return config_; }
  const Tenants& tenants() const { return tenants_; }
  const Sessions& sessions() const { return sessions_; }
  // The leases that stand without a process.
  const std::vector<Lease>& holds() const { return holds_; }
  bool draining() const { return draining_; }

  // A token of zeros asks for something new. A client that brings no errand wants every GPU that it may have, shared.
  Decision decide(const TenantPtr& tenant, const admission::Token& token,
                  const std::optional<admission::Errand>& errand, const std::string& peer);

  // Returns the tenants that it removed. Throws Error, and then changes nothing.
  std::vector<TenantPtr> reload(Config config);
  // Ends the leases and the workers of a removed tenant, unless it has come back.
  void evict(const TenantPtr& tenant);
  // From now on, nothing new starts.
  void drain();
  void reap() { sessions_.reap(); }
  // Starts or replaces the spare worker. Call it when those who wait have had their turn.
  void tend_spare();

  size_t waiting = 0;         // Callers, for the status.
  std::vector<Lease> claims;  // Of the callers that wait ahead of the one to decide on.

 private:
  Decision open_session(const TenantPtr& tenant, const admission::Errand& errand, bool may_rotate,
                        const std::string& peer);
  Decision take_lease(const Tenant& asker, const admission::Errand& errand);
  Decision show_lease(const Tenant& asker, const admission::Errand& errand) const;
  Decision end_lease(const Tenant& asker, const admission::Errand& errand);

  std::optional<Decision> refuse_gpus(const admission::Errand& errand, GpuSet open_to_it, const char* whose) const;
  std::optional<Decision> refuse_crowd(const Tenant& tenant, const admission::Errand& errand) const;
  std::optional<Decision> refuse_overtaking(const Lease& wanted, const admission::Errand& errand) const;
  std::optional<Decision> clear_spare(const Lease& lease, const admission::Errand& errand);
  Decision refuse_leased(const Lease& wanted, GpuSet open_to_it, const admission::Errand& errand) const;
  GpuSet denied_to(const Lease& wanted) const;
  std::optional<size_t> rotation(const Tenant& tenant, GpuSet gpus) const;
  void expect_first_tenant();

  Config config_;
  Tenants tenants_;
  Sessions sessions_{config_};
  std::vector<Lease> holds_;
  std::optional<Placement> expected_;  // Of the next client, going by the last.
  bool draining_ = false;
};

}  // namespace fargpu::daemon
