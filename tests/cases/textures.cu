// Texture and surface objects. The weights are ones that a GPU's eight bits of fraction hold exactly.
#include <cmath>
#include <numeric>

#include "tests/cases/case.h"

namespace {

enum Shape { kIndexed, kLine, kPlane, kVolume, kLayers, kCube, kLevel };

__global__ void fetch_kernel(float* result, cudaTextureObject_t texture, Shape shape, float x, float y, float z) {
  if (shape == kIndexed) *result = tex1Dfetch<float>(texture, static_cast<int>(x));
  if (shape == kLine) *result = tex1D<float>(texture, x);
  if (shape == kPlane) *result = tex2D<float>(texture, x, y);
  if (shape == kVolume) *result = tex3D<float>(texture, x, y, z);
  if (shape == kLayers) *result = tex2DLayered<float>(texture, x, y, static_cast<int>(z));
  if (shape == kCube) *result = texCubemap<float>(texture, x, y, z);
  if (shape == kLevel) *result = tex2DLod<float>(texture, x, y, z);
}

__global__ void fetch_pair_kernel(int* result, cudaTextureObject_t texture) {
  const short2 pair = tex2D<short2>(texture, 1, 0);
  result[0] = pair.x;
  result[1] = pair.y;
}

// Each pixel takes its right neighbour's channels, swapped. Beyond the edge there are zeros.
__global__ void shift_kernel(cudaSurfaceObject_t target, cudaSurfaceObject_t source) {
  const auto pixel = surf2Dread<int2>(source, (threadIdx.x + 1) * sizeof(int2), threadIdx.y, cudaBoundaryModeZero);
  surf2Dwrite(make_int2(pixel.y, pixel.x), target, threadIdx.x * sizeof(int2), threadIdx.y);
}

// In hundredths.
long fetch(cudaTextureObject_t texture, Shape shape, float x, float y = 0, float z = 0) {
  static auto* result = reinterpret_cast<float*>(on_device(1));
  fetch_kernel<<<1, 1>>>(result, texture, shape, x, y, z);
  float value = 0;
  OK(cudaMemcpy(&value, result, sizeof value, kDown));
  return std::lround(value * 100);
}

template <class Element>
void fill(cudaArray_t array, const Element* values, cudaExtent extent) {
  cudaMemcpy3DParms box{.dstArray = array, .kind = kUp};
  box.extent = {extent.width, extent.height != 0 ? extent.height : 1, extent.depth != 0 ? extent.depth : 1};
  box.srcPtr = {const_cast<Element*>(values), extent.width * sizeof(Element), extent.width, box.extent.height};
  OK(cudaMemcpy3D(&box));
}

template <class Element>
cudaResourceDesc array_of(const Element* values, cudaExtent extent, unsigned flags = 0) {
  const cudaChannelFormatDesc channels = cudaCreateChannelDesc<Element>();
  cudaResourceDesc resource{cudaResourceTypeArray};
  OK(cudaMalloc3DArray(&resource.res.array.array, &channels, extent, flags));
  fill(resource.res.array.array, values, extent);
  return resource;
}

// 0, 1, 2 and so on.
const float* counting() {
  static float values[128];
  std::iota(values, values + 128, 0.0F);
  return values;
}

cudaTextureObject_t texture_of(const cudaResourceDesc& resource, cudaTextureDesc sampling = {}) {
  cudaTextureObject_t texture = 0;
  OK(cudaCreateTextureObject(&texture, &resource, &sampling, nullptr));
  return texture;
}

constexpr cudaTextureDesc kLinear{.filterMode = cudaFilterModeLinear};

}  // namespace

CASE(textures_of_each_shape_are_fetched_and_filtered) {
  CHECK_EQ(fetch(texture_of(array_of(counting(), {8, 0, 0}), kLinear), kLine, 2.75F), 225);
  const cudaResourceDesc plane = array_of(counting(), {4, 4, 0});
  CHECK_EQ(fetch(texture_of(plane), kPlane, 1.9F, 2.1F), 900);
  CHECK_EQ(fetch(texture_of(plane, kLinear), kPlane, 1.75F, 2), 725);
  CHECK_EQ(fetch(texture_of(array_of(counting(), {4, 4, 4}), kLinear), kVolume, 1, 0.5F, 2), 2450);
  CHECK_EQ(fetch(texture_of(array_of(counting(), {4, 4, 3}, cudaArrayLayered), kLinear), kLayers, 1, 1.5F, 2), 3650);

  const cudaTextureObject_t cube =
      texture_of(array_of(counting(), {2, 2, 6}, cudaArrayCubemap), {.normalizedCoords = 1});
  CHECK_EQ(fetch(cube, kCube, 1, 0.5F, -0.5F), 100);
  CHECK_EQ(fetch(cube, kCube, 0.5F, -1, -0.5F), 1500);
  CHECK_EQ(fetch(cube, kCube, 0.5F, -0.5F, -1), 2200);
}

CASE(textures_follow_their_address_and_read_modes) {
  const cudaResourceDesc line = array_of(counting() + 1, {4, 0, 0});
  const std::pair<cudaTextureAddressMode, int> beyond[] = {{cudaAddressModeWrap, 200},
                                                           {cudaAddressModeClamp, 400},
                                                           {cudaAddressModeMirror, 300},
                                                           {cudaAddressModeBorder, 0}};
  for (const auto& [mode, wanted] : beyond) {
    CHECK_EQ(fetch(texture_of(line, {.addressMode = {mode}, .normalizedCoords = 1}), kLine, 1.375F), wanted);
  }
  const unsigned char bytes[] = {0, 51, 255};
  const cudaResourceDesc narrow = array_of(bytes, {3, 0, 0});
  CHECK_EQ(fetch(texture_of(narrow, {.readMode = cudaReadModeNormalizedFloat}), kLine, 1), 20);
  cudaTextureObject_t refused = 0;
  CHECK_EQ(cudaCreateTextureObject(&refused, &narrow, &kLinear, nullptr), cudaErrorInvalidFilterSetting);

  const short2 pairs[] = {{1, 2}, {-3, 4}};
  int* result = on_device(2);
  fetch_pair_kernel<<<1, 1>>>(result, texture_of(array_of(pairs, {2, 1, 0})));
  CHECK(read_back(result, 2) == std::vector<int>({-3, 4}));
}

CASE(textures_read_device_memory_and_describe_themselves) {
  cudaResourceDesc rows{cudaResourceTypePitch2D};
  auto& pitched = rows.res.pitch2D;
  pitched = {nullptr, cudaCreateChannelDesc<float>(), 8, 4};
  OK(cudaMallocPitch(&pitched.devPtr, &pitched.pitchInBytes, 32, 4));
  OK(cudaMemcpy2D(pitched.devPtr, pitched.pitchInBytes, counting(), 32, 32, 4, kUp));
  const cudaTextureObject_t texture = texture_of(rows, {.addressMode = {cudaAddressModeClamp, cudaAddressModeBorder}});
  CHECK_EQ(fetch(texture, kPlane, 30, 2), 2300);
  cudaResourceDesc line{cudaResourceTypeLinear};
  line.res.linear = {pitched.devPtr, pitched.desc, 32};
  CHECK_EQ(fetch(texture_of(line), kIndexed, 5), 500);

  cudaResourceDesc resource{};
  cudaTextureDesc sampling{};
  OK(cudaGetTextureObjectResourceDesc(&resource, texture));
  OK(cudaGetTextureObjectTextureDesc(&sampling, texture));
  CHECK(resource.res.pitch2D.devPtr == pitched.devPtr && resource.res.pitch2D.height == 4);
  CHECK(resource.res.pitch2D.desc.x == 32 && resource.res.pitch2D.desc.f == cudaChannelFormatKindFloat);
  CHECK(sampling.addressMode[1] == cudaAddressModeBorder && sampling.readMode == cudaReadModeElementType);
  OK(cudaDestroyTextureObject(texture));
}

CASE(each_level_of_a_mipmapped_array_is_an_array) {
  const cudaChannelFormatDesc channels = cudaCreateChannelDesc<float>();
  cudaResourceDesc resource{cudaResourceTypeMipmappedArray};
  cudaMipmappedArray_t& whole = resource.res.mipmap.mipmap;
  OK(cudaMallocMipmappedArray(&whole, &channels, {8, 4, 0}, 3));
  for (unsigned index = 0; index < 3; ++index) {
    cudaArray_t level = nullptr;
    cudaExtent extent{};
    OK(cudaGetMipmappedArrayLevel(&level, whole, index));
    OK(cudaArrayGetInfo(nullptr, &extent, nullptr, level));
    CHECK(extent.width == 8U >> index && extent.height == 4U >> index);
    fill(level, counting() + 40 * index, extent);
  }
  const cudaTextureObject_t texture = texture_of(resource, {.normalizedCoords = 1, .maxMipmapLevelClamp = 2});
  CHECK_EQ(fetch(texture, kLevel, 0.8F, 0.6F, 0), 2200);
  CHECK_EQ(fetch(texture, kLevel, 0.8F, 0.6F, 1), 4700);
  CHECK_EQ(fetch(texture, kLevel, 0.8F, 0.6F, 2), 8100);
  cudaResourceDesc described{};
  OK(cudaGetTextureObjectResourceDesc(&described, texture));
  CHECK(described.res.mipmap.mipmap == whole);
  OK(cudaDestroyTextureObject(texture));
  OK(cudaFreeMipmappedArray(whole));
}

CASE(kernels_read_and_write_surfaces) {
  const std::vector<int> words = pattern(2 * 5 * 3, 1);
  cudaSurfaceObject_t surfaces[2];
  cudaResourceDesc resource{};
  for (cudaSurfaceObject_t& surface : surfaces) {
    resource = array_of(reinterpret_cast<const int2*>(words.data()), {5, 3, 0}, cudaArraySurfaceLoadStore);
    OK(cudaCreateSurfaceObject(&surface, &resource));
  }
  shift_kernel<<<1, dim3(5, 3)>>>(surfaces[1], surfaces[0]);
  cudaResourceDesc described{};
  OK(cudaGetSurfaceObjectResourceDesc(&described, surfaces[1]));
  CHECK(described.res.array.array == resource.res.array.array);
  std::vector<int> seen(words.size());
  OK(cudaMemcpy2DFromArray(seen.data(), 40, resource.res.array.array, 0, 0, 40, 3, kDown));
  for (size_t i = 0; i < seen.size(); ++i) CHECK_EQ(seen[i], i % 10 >= 8 ? 0 : words[(i + 2) ^ 1]);
  for (const cudaSurfaceObject_t surface : surfaces) OK(cudaDestroySurfaceObject(surface));
}
