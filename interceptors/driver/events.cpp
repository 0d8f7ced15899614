// Events. The worker reports completed records, so a query seldom has to ask.
#include <utility>

#include "client_lib/waits.h"
#include "driver_calls.h"
#include "interceptors/driver/entry.h"

namespace fargpu::client::intercept {
namespace {

using protocol::handle_of;
using protocol::id_of;

bool only_driver_knows(const Event& event) {
  return event.unwatched || event.recorded_elsewhere || !event.context->server().captures.empty();
}

// Runs a call that tells, if it succeeds, that the event's last record is complete.
CUresult ask_about(Call& call, CUevent handle, const Event& event, CUresult (*ask)(Call&, CUevent)) {
  const StreamRef stream = only_driver_knows(event) ? nullptr : event.stream;
  const Ticket ticket = event.ticket;
  FARGPU_TRY(ask(call, handle));
  if (stream) stream->complete(ticket);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuEventCreate(Call& call, CUevent* phEvent, unsigned Flags) {
  constexpr unsigned kFlags = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS;
  Context* context = nullptr;
  FARGPU_TRY(call.current(context));
  const bool timed_interprocess = (Flags & (CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING)) == CU_EVENT_INTERPROCESS;
  if (phEvent == nullptr || (Flags & ~kFlags) != 0 || timed_interprocess) return CUDA_ERROR_INVALID_VALUE;
  const HandleId handle = call.client.new_handle();
  FARGPU_TRY(remote::cuEventCreate(call, handle_of<CUevent>(handle), Flags));
  call.client.events[handle] = {context};
  return give(phEvent, handle_of<CUevent>(handle));
}

CUresult cuEventDestroy(Call& call, CUevent hEvent) {
  FARGPU_TRY(remote::cuEventDestroy(call, hEvent));
  call.client.events.erase(id_of(hEvent));
  return CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(Call& call, CUevent hEvent, CUstream hStream, unsigned flags) {
  Stream* stream = nullptr;
  Event* event = nullptr;
  FARGPU_TRY(call.find(hStream, stream));
  FARGPU_TRY(call.find(hEvent, event));
  if (&event->context->owner() != &stream->context->owner()) return CUDA_ERROR_INVALID_HANDLE;
  // The driver judges a record during a capture, and only it knows what the event then means.
  const bool watched = flags == CU_EVENT_RECORD_DEFAULT && stream->context->server().captures.empty();
  const Ticket ticket = call.client.ticket + 1;
  event->stream = watched ? stream->shared_from_this() : nullptr;
  event->ticket = ticket;
  event->unwatched = !watched;
  event->recorded_elsewhere |= flags == CU_EVENT_RECORD_EXTERNAL;
  const protocol::RecordEvent message{id_of(hEvent), stream->handle, watched ? stream->id : 0, ticket, flags};
  return call.submit(*stream, message, watched);
}

CUresult cuEventRecord(Call& call, CUevent hEvent, CUstream hStream) {
  return cuEventRecordWithFlags(call, hEvent, hStream, CU_EVENT_RECORD_DEFAULT);
}

CUresult cuEventQuery(Call& call, CUevent hEvent) {
  Event* event = nullptr;
  FARGPU_TRY(call.find(hEvent, event));
  Server& server = event->context->server();
  if (!only_driver_knows(*event)) {
    if (!event->stream || event->stream->has_completed(event->ticket)) return CUDA_SUCCESS;
    if (!std::exchange(server.events_stale, false)) {
      call.flush_later(server);
      return CUDA_ERROR_NOT_READY;
    }
  }
  return ask_about(call, hEvent, *event, remote::cuEventQuery);
}

CUresult cuEventSynchronize(Call& call, CUevent hEvent) {
  Event* event = nullptr;
  FARGPU_TRY(call.find(hEvent, event));
  if (!only_driver_knows(*event) && (!event->stream || event->stream->has_synced(event->ticket))) return CUDA_SUCCESS;
  const StreamRef stream = only_driver_knows(*event) ? nullptr : event->stream;
  const Ticket ticket = event->ticket;
  FARGPU_TRY(ask_about(call, hEvent, *event, remote::cuEventSynchronize));
  if (stream) note_synced(*stream, ticket);
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(Call& call, CUstream hStream, CUevent hEvent, unsigned Flags) {
  Stream* stream = nullptr;
  Event* event = nullptr;
  FARGPU_TRY(call.find(hStream, stream));
  FARGPU_TRY(call.find(hEvent, event));
  // No driver knows both a stream and an event of another server, so the caller waits in the stream's place.
  if (&event->context->server() != &stream->context->server()) return cuEventSynchronize(call, hEvent);
  call.hints.needs_verdict = Flags != CU_EVENT_WAIT_DEFAULT || only_driver_knows(*event);
  return remote::cuStreamWaitEvent(call, hStream, hEvent, Flags);
}

}  // namespace fargpu::client::intercept
