// A copy with memory on a server other than its stream's.
#pragma once

#include "client_lib/copy.h"

namespace fargpu::client {

struct CopyEnd {
  Context* context = nullptr;  // One that can reach its memory. Null for host memory.
  bool certain = false;        // The driver is sure to accept it.
};

CUresult copy_across_servers(Call& call, const Copy& request, Stream& stream, bool synchronous, CopyEnd target,
                             CopyEnd source);

}  // namespace fargpu::client
