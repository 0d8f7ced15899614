#include "server/tenancy.h"

#include "common/fd.h"
#include "common/mapping.h"
#include "server/ledger.h"

namespace fargpu {
namespace {

Tenancy entered_tenancy;
Ledger unshared_ledger;
Ledger* entered_ledger = &unshared_ledger;
const Mapping* ledger_mapping = nullptr;  // Never destroyed: threads use it until the process ends.

}  // namespace

void enter_tenancy(const Tenancy& tenancy) {
  const Fd file(kLedgerDescriptor);
  ledger_mapping = new Mapping(Mapping::shared(file.get(), sizeof(Ledger)));
  entered_ledger = reinterpret_cast<Ledger*>(ledger_mapping->bytes().data());
  entered_tenancy = tenancy;
}

const Tenancy& own_tenancy() { return entered_tenancy; }
Ledger& own_ledger() { return *entered_ledger; }
LedgerSlot& own_slot() { return entered_ledger->slots[entered_tenancy.slot]; }

void count_received(uint64_t bytes) { own_slot().received.fetch_add(bytes, std::memory_order_relaxed); }
void count_sent(uint64_t bytes) { own_slot().sent.fetch_add(bytes, std::memory_order_relaxed); }

}  // namespace fargpu
