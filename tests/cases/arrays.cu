// Arrays, and every way to copy to and from them.
#define CUDA_ENABLE_DEPRECATED
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#pragma nv_diag_suppress 1444
#include <cuda.h>

#include <algorithm>
#include <random>

#include "tests/cases/case.h"

namespace {

constexpr size_t kWord = sizeof(int);
constexpr cudaMemcpyKind kAcross = cudaMemcpyDeviceToDevice;

template <class Element = int>
cudaArray_t make_array(cudaExtent extent, unsigned flags = 0) {
  const cudaChannelFormatDesc channels = cudaCreateChannelDesc<Element>();
  cudaArray_t array = nullptr;
  OK(cudaMalloc3DArray(&array, &channels, extent, flags));
  return array;
}

std::vector<int> rows_of(cudaArray_t array, size_t width, size_t height) {
  std::vector<int> words(width * height, -1);
  OK(cudaMemcpy2DFromArray(words.data(), width * kWord, array, 0, 0, width * kWord, height, kDown));
  return words;
}

void fill_rows(cudaArray_t array, const std::vector<int>& words, size_t width) {
  OK(cudaMemcpy2DToArray(array, 0, 0, words.data(), width * kWord, width * kWord, words.size() / width, kUp));
}

// Between a box of an array and the same box of a host image of the whole array.
cudaError_t copy_box(cudaArray_t array, cudaPitchedPtr image, size_t element, cudaPos at, cudaExtent extent, bool up) {
  cudaMemcpy3DParms box{};
  (up ? box.dstArray : box.srcArray) = array;
  (up ? box.dstPos : box.srcPos) = at;
  (up ? box.srcPtr : box.dstPtr) = image;
  (up ? box.srcPos : box.dstPos) = {at.x * element, at.y, at.z};
  box.extent = extent;
  box.kind = up ? kUp : kDown;
  return cudaMemcpy3D(&box);
}

}  // namespace

CASE(random_boxes_of_arrays_match_a_model) {
  std::mt19937 random(5);
  const std::pair<cudaExtent, unsigned> shapes[] = {{{9001, 0, 0}, 0},
                                                    {{301, 211, 0}, 0},
                                                    {{67, 43, 29}, 0},
                                                    {{501, 0, 37}, cudaArrayLayered},
                                                    {{33, 33, 12}, cudaArrayLayered | cudaArrayCubemap}};
  for (const auto& [shape, flags] : shapes) {
    cudaArray_t array = make_array<int4>(shape, flags);
    const cudaExtent all{shape.width, std::max<size_t>(shape.height, 1), std::max<size_t>(shape.depth, 1)};
    const auto image = [&](std::vector<int>& words) {
      return cudaPitchedPtr{words.data(), all.width * sizeof(int4), all.width, all.height};
    };
    std::vector<int> model = pattern(4 * all.width * all.height * all.depth, 0);
    OK(copy_box(array, image(model), sizeof(int4), {}, all, true));
    for (int step = 1; step <= 6; ++step) {
      const cudaPos at{random() % all.width / 2, random() % all.height / 2, random() % all.depth / 2};
      const cudaExtent part{1 + random() % (all.width - at.x), 1 + random() % (all.height - at.y),
                            1 + random() % (all.depth - at.z)};
      std::vector<int> fresh = pattern(model.size(), step);
      OK(copy_box(array, image(fresh), sizeof(int4), at, part, true));
      for (size_t row = 0; row < part.height * part.depth; ++row) {
        const size_t first =
            4 * (((at.z + row / part.height) * all.height + at.y + row % part.height) * all.width + at.x);
        std::copy_n(&fresh[first], 4 * part.width, &model[first]);
      }
      std::vector<int> seen = model;
      OK(copy_box(array, image(seen), sizeof(int4), at, part, false));
      CHECK(seen == model);
    }
    std::vector<int> seen(model.size());
    OK(copy_box(array, image(seen), sizeof(int4), {}, all, false));
    CHECK(seen == model);

    cudaExtent extent{};
    cudaChannelFormatDesc channels{};
    unsigned its_flags = 0;
    OK(cudaArrayGetInfo(&channels, &extent, &its_flags, array));
    CHECK(extent.width == shape.width && extent.height == shape.height && extent.depth == shape.depth);
    CHECK(its_flags == flags && channels.w == 32 && channels.f == cudaChannelFormatKindSigned);
    OK(cudaFreeArray(array));
  }
}

CASE(long_copies_of_an_array_keep_stream_order) {
  constexpr size_t kWidth = 3001;
  constexpr size_t kHeight = kManyWords / kWidth;
  constexpr size_t kWords = kWidth * kHeight;
  constexpr size_t kPitch = kWidth * kWord;
  cudaArray_t array = make_array({kWidth, kHeight, 0});
  int* device = on_device(1);
  int* source = pinned(kWords);
  int* target = pinned(kWords);
  std::vector<int> words = pattern(kWords, 1);
  std::copy(words.begin(), words.end(), source);
  cudaStream_t stream = make_stream();

  Gate gate(stream);
  store_late(device, words[7] = 77, 0, stream);
  OK(cudaMemcpyAsync(source + 7, device, kWord, kDown, stream));
  OK(cudaMemcpy2DToArrayAsync(array, 0, 0, source, kPitch, kPitch, kHeight, kUp, stream));
  OK(cudaMemcpy2DToArrayAsync(array, 5 * kWord, 9, device, kWord, kWord, 1, cudaMemcpyDefault, stream));
  words[9 * kWidth + 5] = 77;
  OK(cudaMemcpy2DFromArrayAsync(target, kPitch, array, 0, 0, kPitch, kHeight, kDown, stream));
  CHECK_EQ(target[1], 0);
  gate.open();
  OK(cudaStreamSynchronize(stream));
  CHECK(std::equal(words.begin(), words.end(), target));
}

CASE(runs_of_bytes_go_on_in_an_arrays_next_row) {
  cudaArray_t wide = make_array({10, 6, 0});
  cudaArray_t narrow = make_array({4, 15, 0});
  std::vector<int> model = pattern(60, 1);
  fill_rows(wide, model, 10);
  fill_rows(narrow, std::vector<int>(60), 4);
  const std::vector<int> run = pattern(35, 2);
  OK(cudaMemcpyToArray(wide, 7 * kWord, 1, run.data(), 35 * kWord, kUp));
  std::copy(run.begin(), run.end(), &model[17]);
  CHECK(rows_of(wide, 10, 6) == model);

  OK(cudaMemcpyArrayToArray(narrow, kWord, 2, wide, 7 * kWord, 1, 35 * kWord));
  std::vector<int> seen(35);
  OK(cudaMemcpyFromArray(seen.data(), narrow, kWord, 2, 35 * kWord, kDown));
  CHECK(seen == run);
  OK(cudaMemcpy2DArrayToArray(narrow, 0, 0, wide, 2 * kWord, 3, 4 * kWord, 2));
  CHECK_EQ(rows_of(narrow, 4, 2)[7], model[45]);
}

CASE(the_driver_copies_lines_of_arrays) {
  int* device = on_device(64);
  const auto address = reinterpret_cast<CUdeviceptr>(device);
  const CUDA_ARRAY_DESCRIPTOR shape{64, 0, CU_AD_FORMAT_SIGNED_INT32, 1};
  CUarray first = nullptr;
  CUarray second = nullptr;
  OK(cuArrayCreate(&first, &shape));
  OK(cuArrayCreate(&second, &shape));
  const std::vector<int> words = pattern(16, 3);
  OK(cuMemcpyHtoA(first, 4 * kWord, words.data(), 16 * kWord));
  OK(cuMemcpyAtoA(second, 8 * kWord, first, 4 * kWord, 16 * kWord));
  OK(cuMemcpyAtoD(address, second, 8 * kWord, 16 * kWord));
  add(device, 16, 1);
  OK(cuMemcpyDtoA(first, 48 * kWord, address, 16 * kWord));
  std::vector<int> seen(16);
  OK(cuMemcpyAtoH(seen.data(), first, 48 * kWord, 16 * kWord));
  for (size_t i = 0; i < 16; ++i) CHECK_EQ(seen[i], words[i] + 1);

  // A batch counts in elements.
  CUDA_MEMCPY3D_BATCH_OP operation{};
  operation.src.type = CU_MEMCPY_OPERAND_TYPE_ARRAY;
  operation.src.op.array = {second, {10, 0, 0}};
  operation.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
  operation.dst.op.ptr.ptr = address;
  operation.extent = {3, 1, 1};
  operation.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  OK(cuMemcpy3DBatchAsync(1, &operation, 0, make_stream(cudaStreamDefault)));
  CHECK(read_back(device, 4) == std::vector<int>({words[2], words[3], words[4], words[3] + 1}));

  CUDA_ARRAY_DESCRIPTOR described{};
  OK(cuArrayGetDescriptor(&described, second));
  CHECK(described.Width == 64 && described.Format == shape.Format);
  OK(cuArrayDestroy(first));
}

CASE(bad_copies_of_arrays_fail_at_once_and_do_no_harm) {
  cudaArray_t array = make_array({8, 4, 0});
  int* device = on_device(64);
  std::vector<int> words = pattern(32, 1);
  fill_rows(array, words, 8);
  CHECK_EQ(cudaMemcpy2DToArrayAsync(array, kWord, 0, device, 8 * kWord, 8 * kWord, 1, kAcross), cudaErrorInvalidValue);
  CHECK_EQ(cudaMemcpy2DToArrayAsync(array, 0, 3, device, 8 * kWord, 8 * kWord, 2, kAcross), cudaErrorInvalidValue);
  CHECK_EQ(cudaMemcpy2DToArray(array, 0, 0, device, 8 * kWord, 8 * kWord, 1, kDown), cudaErrorInvalidMemcpyDirection);
  cudaArray_t none = nullptr;
  const cudaChannelFormatDesc three = cudaCreateChannelDesc(32, 32, 32, 0, cudaChannelFormatKindFloat);
  CHECK_EQ(cudaMallocArray(&none, &three, 8, 8), cudaErrorInvalidChannelDescriptor);
  OK(cudaFreeArray(nullptr));
  CHECK(rows_of(array, 8, 4) == words);
  OK(cudaDeviceReset());
  array = make_array({8, 4, 0});
  fill_rows(array, words, 8);
  CHECK(rows_of(array, 8, 4) == words);
}

CASE(a_graph_copies_an_array_at_each_launch) {
  cudaArray_t array = make_array({16, 8, 0});
  int* source = pinned(128);
  int* target = pinned(128);
  cudaStream_t stream = make_stream();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaMemcpy2DToArrayAsync(array, 0, 0, source, 16 * kWord, 16 * kWord, 8, kUp, stream));
  OK(cudaMemcpy2DFromArrayAsync(target, 4 * kWord, array, 2 * kWord, 1, 4 * kWord, 3, kDown, stream));
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  for (int launch = 1; launch <= 2; ++launch) {
    std::copy_n(pattern(128, launch).data(), 128, source);
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamSynchronize(stream));
    for (int i = 0; i < 12; ++i) CHECK_EQ(target[i], source[(1 + i / 4) * 16 + 2 + i % 4]);
  }
}

CASE(an_array_is_copied_to_another_device) {
  int devices = 0;
  OK(cudaGetDeviceCount(&devices));
  const std::vector<int> words = pattern(300 * 200, 4);
  cudaMemcpy3DPeerParms box{.srcDevice = 0, .dstDevice = devices - 1, .extent = {300, 200, 1}};
  box.srcArray = make_array({300, 200, 0});
  fill_rows(box.srcArray, words, 300);
  OK(cudaSetDevice(box.dstDevice));
  box.dstArray = make_array({300, 200, 0});
  OK(cudaMemcpy3DPeer(&box));
  CHECK(rows_of(box.dstArray, 300, 200) == words);
}

CASE(a_deferred_array_works_once_it_is_mapped) {
  int devices = 0;
  OK(cudaGetDeviceCount(&devices));
  const int device = devices - 1;
  OK(cudaSetDevice(device));
  cudaArray_t array = make_array({64, 64, 0}, cudaArrayDeferredMapping);
  cudaArrayMemoryRequirements needs{};
  OK(cudaArrayGetMemoryRequirements(&needs, array, device));
  CHECK(needs.size >= 64 * 64 * kWord);

  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  properties.allocFlags.usage = CU_MEM_CREATE_USAGE_TILE_POOL;
  size_t granule = 0;
  OK(cuMemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  CUarrayMapInfo mapping{.resourceType = CU_RESOURCE_TYPE_ARRAY, .memOperationType = CU_MEM_OPERATION_TYPE_MAP};
  mapping.resource.array = reinterpret_cast<CUarray>(array);
  mapping.deviceBitMask = 1U << device;
  OK(cuMemCreate(&mapping.memHandle.memHandle, (needs.size + granule - 1) / granule * granule, &properties, 0));
  OK(cuMemMapArrayAsync(&mapping, 1, nullptr));
  const std::vector<int> words = pattern(64 * 64, 6);
  fill_rows(array, words, 64);
  CHECK(rows_of(array, 64, 64) == words);
}
