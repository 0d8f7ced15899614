// MG's operators on a periodic cube. Each thread takes one (x, y), and a run of planes in z.
#pragma once

#include "examples/warp_sum.h"

constexpr int kBlock = 128;
constexpr int kRun = 8;  // A stencil reads each plane once in a run, and two more.

// One slab's view of a level, whose side is a power of two: either the whole cube, or some planes and a ghost plane on
// each side of them.
struct Grid {
  double* data;
  int side;
  int shift;  // From z to a stored plane.
  int wrap;   // All ones where there are ghosts.

  __host__ __device__ double* plane(int z) const { return data + ((z + shift) & wrap) * side * side; }
};

struct Planes {
  int first, end;
};

// For a point itself, and its neighbours across a face, an edge and a corner.
struct Weights {
  double centre, face, edge, corner;
};

// A point's value, and the sums of its neighbours in the same plane.
struct Ring {
  double centre, sides, diagonals;
};

struct Column {
  int at, x, y, first, end;
};

__device__ inline Column own_column(int side, Planes planes) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  const int first = planes.first + blockIdx.y * kRun;
  return {at, at & (side - 1), at >> (__ffs(side) - 1), first, min(first + kRun, planes.end)};
}

__device__ inline Ring ring_at(const Grid& grid, int x, int y, int z) {
  const int last = grid.side - 1;
  const double* row = grid.plane(z) + y * grid.side;
  const double* before = grid.plane(z) + ((y - 1) & last) * grid.side;
  const double* after = grid.plane(z) + ((y + 1) & last) * grid.side;
  const int left = (x - 1) & last;
  const int right = (x + 1) & last;
  return {__ldg(row + x), __ldg(row + left) + __ldg(row + right) + __ldg(before + x) + __ldg(after + x),
          __ldg(before + left) + __ldg(before + right) + __ldg(after + left) + __ldg(after + right)};
}

__device__ inline double weigh(const Weights& weights, const Ring& below, const Ring& level, const Ring& above) {
  return weights.centre * level.centre + weights.face * (level.sides + below.centre + above.centre) +
         weights.edge * (level.diagonals + below.sides + above.sides) +
         weights.corner * (below.diagonals + above.diagonals);
}

// out = base + weights * in. `base` may be `out`, or have no data, which stands for zero.
__global__ void add_stencil(Grid out, Planes planes, Grid base, Weights weights, Grid in) {
  const Column column = own_column(out.side, planes);
  Ring below = ring_at(in, column.x, column.y, column.first - 1);
  Ring level = ring_at(in, column.x, column.y, column.first);
  for (int z = column.first; z < column.end; ++z) {
    const Ring above = ring_at(in, column.x, column.y, z + 1);
    const double start = base.data != nullptr ? base.plane(z)[column.at] : 0;
    out.plane(z)[column.at] = start + weigh(weights, below, level, above);
    below = level;
    level = above;
  }
}

// Coarse point i lies on fine point 2i + 1.
__global__ void restrict_to(Grid coarse, Planes planes, Weights weights, Grid fine) {
  const Column column = own_column(coarse.side, planes);
  const int x = 2 * column.x + 1;
  const int y = 2 * column.y + 1;
  Ring below = ring_at(fine, x, y, 2 * column.first);
  for (int z = column.first; z < column.end; ++z) {
    const Ring above = ring_at(fine, x, y, 2 * z + 2);
    coarse.plane(z)[column.at] = weigh(weights, below, ring_at(fine, x, y, 2 * z + 1), above);
    below = above;
  }
}

// Trilinear. Fine point i lies between coarse points (i - 1) / 2 and i / 2, rounded down, which may be the same one.
__global__ void interpolate_to(Grid fine, Planes planes, bool adds, Grid coarse) {
  const Column column = own_column(fine.side, planes);
  const int last = coarse.side - 1;
  const int x[] = {(column.x - 1) >> 1 & last, column.x >> 1};
  const int y[] = {((column.y - 1) >> 1 & last) * coarse.side, (column.y >> 1) * coarse.side};
  const auto square = [&](int z) {
    const double* plane = coarse.plane(z);
    return __ldg(plane + y[0] + x[0]) + __ldg(plane + y[0] + x[1]) + __ldg(plane + y[1] + x[0]) +
           __ldg(plane + y[1] + x[1]);
  };
  double below = square((column.first - 1) >> 1);
  for (int z = column.first; z < column.end; ++z) {
    const double above = z % 2 == 0 ? square(z >> 1) : below;
    double& point = fine.plane(z)[column.at];
    point = (adds ? point : 0) + (below + above) / 8;
    below = above;
  }
}

// Each thread takes all of the planes.
__global__ void add_squares(Grid grid, Planes planes, double* total) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  double sum = 0;
  for (int z = planes.first; z < planes.end; ++z) sum += grid.plane(z)[at] * grid.plane(z)[at];
  add_warp_sum(total, sum);
}
