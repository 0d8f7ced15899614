// Fuzzy C-means with a fuzziness of 2, with the points split between the CPU and the GPUs.

#include "examples/split/points.h"

constexpr int kClusters = 8;
// Added to each squared distance, so that a point on a centre belongs to it.
constexpr double kNearest = 1e-30;

// The parameters are the centres. A cluster's sums are its weighted coordinates, then its weight.
struct CMeans {
  static constexpr int kParameters = kClusters * kDimensions;
  static constexpr int kSums = kClusters * (kDimensions + 1);

  __host__ __device__ static void add(const double* point, const double* centres, double* sums) {
    double closeness[kClusters];
    double total = 0;
    for (int c = 0; c < kClusters; ++c) {
      double squared = kNearest;
      for (int d = 0; d < kDimensions; ++d) {
        const double offset = point[d] - centres[c * kDimensions + d];
        squared += offset * offset;
      }
      total += closeness[c] = 1 / squared;
    }
    const double scale = 1 / total;
    for (int c = 0; c < kClusters; ++c) {
      const double weight = closeness[c] * scale * closeness[c] * scale;
      for (int d = 0; d < kDimensions; ++d) sums[c * (kDimensions + 1) + d] += weight * point[d];
      sums[c * (kDimensions + 1) + kDimensions] += weight;
    }
  }
};

Numbers next_centres(const Numbers& sums) {
  Numbers centres;
  for (const double* own = sums.data(); own != sums.data() + sums.size(); own += kDimensions + 1) {
    for (int d = 0; d < kDimensions; ++d) centres.push_back(own[d] / own[kDimensions]);
  }
  return centres;
}

// Bezdek's form: a point's membership of cluster c is 1 / sum over k of (distance to c / distance to k)^2.
Numbers plain_pass(const double* points, size_t rows, const Numbers& centres) {
  Numbers moved(centres.size()), weights(kClusters);
  for (const double* point = points; point != points + rows * kDimensions; point += kDimensions) {
    Numbers squared(kClusters, kNearest);
    for (size_t i = 0; i < centres.size(); ++i)
      squared[i / kDimensions] += std::pow(point[i % kDimensions] - centres[i], 2);
    for (int c = 0; c < kClusters; ++c) {
      double ratios = 0;
      for (const double other : squared) ratios += squared[c] / other;
      weights[c] += std::pow(ratios, -2);
      for (int d = 0; d < kDimensions; ++d) moved[c * kDimensions + d] += point[d] / (ratios * ratios);
    }
  }
  for (size_t i = 0; i < moved.size(); ++i) moved[i] /= weights[i / kDimensions];
  return moved;
}

Study make_study(const Options& options) {
  const Job job = point_job<CMeans>(options);
  Study study{job, kClusters * (5 * kDimensions + 6)};
  study.fill = [=](double* points) { scatter_points(points, job.rows, kClusters); };
  study.start = [](const double* points) { return Numbers(points, points + CMeans::kParameters); };
  study.update = next_centres;
  study.plain = [=](const double* points, Numbers centres) {
    for (int pass = 0; pass < job.passes; ++pass) centres = plain_pass(points, job.rows, centres);
    return centres;
  };
  return study;
}

int main(int argc, char** argv) { return run_study("cmeans", argc, argv, kPointOptions, make_study); }
