#pragma once

#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>

extern "C" {
void AnnotateIgnoreWritesBegin(const char* file, int line);
void AnnotateIgnoreWritesEnd(const char* file, int line);
}
#endif

namespace fargpu::transport {

// Spans the moving of a write's bytes. What orders that with other uses of the memory passes through the peer's
// process, where ThreadSanitizer cannot see it, so it is told to ignore this thread's reads and writes meanwhile.
struct [[maybe_unused]] PeerOrdered {
#if defined(__SANITIZE_THREAD__)
  PeerOrdered() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~PeerOrdered() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
#endif
};

// A message may answer any that this process sent before it came, to any peer. ThreadSanitizer assumes that of sockets,
// and these two tell it so of a channel that has none.
#if defined(__SANITIZE_THREAD__)
inline char messages_sent;
inline void order_before_answers() { __tsan_release(&messages_sent); }
inline void order_after_sends() { __tsan_acquire(&messages_sent); }
#else
inline void order_before_answers() {}
inline void order_after_sends() {}
#endif

}  // namespace fargpu::transport
