#include "client_lib/offered_calls.h"

namespace fargpu::client {
namespace {

// The calls of the first release, whose workers send no list. A space ends each name.
constexpr std::string_view kFirstReleaseCalls =
    "AskClusters AskNvml AwaitCopy BlockCopy CheckCapture CloseBlock CloseContext CreateUserObject DescribeCapture "
    "DescribeFunction DeviceCopy ExposeDevice HideDevice ImagePart InlineDownload InlineUpload LaneDownload "
    "LaneUpload Launch LibraryCall ListKernels LoadImage OpenBlock OpenContext OpenSession OpenStaging Ping "
    "PrintGraph QueueHostFunction QueuedLibraryCalls RecordEvent SetCapturing TimeLocalCopy cuCtxDisablePeerAccess "
    "cuCtxEnablePeerAccess cuCtxGetApiVersion cuCtxGetCacheConfig cuCtxGetFlags cuCtxGetLimit "
    "cuCtxGetSharedMemConfig cuCtxGetStreamPriorityRange cuCtxResetPersistingL2Cache cuCtxSetCacheConfig "
    "cuCtxSetFlags cuCtxSetLimit cuCtxSetSharedMemConfig cuCtxSynchronize cuDeviceCanAccessPeer "
    "cuDeviceGetDefaultMemPool cuDeviceGetExecAffinitySupport cuDeviceGetGraphMemAttribute cuDeviceGetMemPool "
    "cuDeviceGetP2PAttribute cuDeviceGetTexture1DLinearMaxWidth cuDeviceGraphMemTrim cuDevicePrimaryCtxSetFlags_v2 "
    "cuDeviceSetGraphMemAttribute cuDeviceSetMemPool cuEventCreate cuEventDestroy_v2 cuEventElapsedTime_v2 "
    "cuEventQuery cuEventSynchronize cuFuncGetAttribute cuFuncGetModule cuFuncGetParamInfo cuFuncIsLoaded "
    "cuFuncLoad cuFuncSetAttribute cuFuncSetCacheConfig cuFuncSetSharedMemConfig cuGraphAddChildGraphNode "
    "cuGraphAddDependencies_v2 cuGraphAddEmptyNode cuGraphChildGraphNodeGetGraph cuGraphClone cuGraphCreate "
    "cuGraphDestroy cuGraphDestroyNode cuGraphExecDestroy cuGraphExecGetFlags cuGraphExecUpdate_v2 "
    "cuGraphGetEdges_v2 cuGraphGetNodes cuGraphGetRootNodes cuGraphInstantiateWithFlags "
    "cuGraphInstantiateWithParams cuGraphLaunch cuGraphNodeFindInClone cuGraphNodeGetDependencies_v2 "
    "cuGraphNodeGetDependentNodes_v2 cuGraphNodeGetType cuGraphReleaseUserObject cuGraphRemoveDependencies_v2 "
    "cuGraphRetainUserObject cuGraphUpload cuKernelGetAttribute cuKernelGetFunction cuKernelGetParamInfo "
    "cuKernelSetAttribute cuKernelSetCacheConfig cuLibraryGetGlobal cuLibraryGetKernel cuLibraryGetKernelCount "
    "cuLibraryGetModule cuLibraryUnload cuMemAddressFree cuMemAddressReserve cuMemAllocAsync "
    "cuMemAllocFromPoolAsync cuMemAllocPitch_v2 cuMemAlloc_v2 cuMemCreate cuMemFreeAsync cuMemFree_v2 "
    "cuMemGetAccess cuMemGetAddressRange_v2 cuMemGetAllocationGranularity cuMemGetAllocationPropertiesFromHandle "
    "cuMemGetDefaultMemPool cuMemGetInfo_v2 cuMemGetMemPool cuMemMap cuMemPoolCreate cuMemPoolDestroy "
    "cuMemPoolGetAccess cuMemPoolGetAttribute cuMemPoolSetAccess cuMemPoolSetAttribute cuMemPoolTrimTo cuMemRelease "
    "cuMemRetainAllocationHandle cuMemSetAccess cuMemSetMemPool cuMemUnmap cuMemsetD16Async cuMemsetD2D16Async "
    "cuMemsetD2D32Async cuMemsetD2D8Async cuMemsetD32Async cuMemsetD8Async cuModuleEnumerateFunctions "
    "cuModuleGetFunction cuModuleGetFunctionCount cuModuleGetGlobal_v2 cuModuleGetLoadingMode cuModuleUnload "
    "cuOccupancyAvailableDynamicSMemPerBlock cuOccupancyMaxActiveBlocksPerMultiprocessor "
    "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxPotentialBlockSizeWithFlags "
    "cuPointerGetAttribute cuPointerSetAttribute cuProfilerStart cuProfilerStop cuStreamBeginCaptureToGraph "
    "cuStreamBeginCapture_v2 cuStreamCopyAttributes cuStreamCreateWithPriority cuStreamDestroy_v2 "
    "cuStreamEndCapture cuStreamGetAttribute cuStreamGetPriority cuStreamIsCapturing cuStreamQuery "
    "cuStreamSetAttribute cuStreamSynchronize cuStreamUpdateCaptureDependencies_v2 cuStreamWaitEvent "
    "cuStreamWriteValue32_v2 cuStreamWriteValue64_v2 cuTensorMapEncodeIm2col cuTensorMapEncodeIm2colWide "
    "cuTensorMapEncodeTiled cuTensorMapReplaceAddress cuThreadExchangeStreamCaptureMode cuUserObjectRelease "
    "cuUserObjectRetain ";

}  // namespace

std::unordered_set<uint32_t> offered_calls(protocol::Decoder& reply) {
  std::unordered_set<uint32_t> calls;
  if (reply.empty()) {
    for (std::string_view rest = kFirstReleaseCalls; !rest.empty(); rest.remove_prefix(rest.find(' ') + 1)) {
      calls.insert(protocol::message_id(rest.substr(0, rest.find(' '))));
    }
    return calls;
  }
  for (auto left = reply.get<uint32_t>(); left > 0; --left) calls.insert(reply.get<uint32_t>());
  return calls;
}

}  // namespace fargpu::client
