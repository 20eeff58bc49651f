// Batches of images with up to three axes, the innermost first.
#pragma once

#include "problem.cuh"

namespace kanext::cuda {

using Triple = std::array<int64_t, 3>;

struct Images {
  // The layout of `sizes` pixels in each image, `steps` apart.
  Layout get_pixels(const Triple& sizes, const Triple& steps = {1, 1, 1}) const {
    return {{sizes[0], strides[0] * steps[0]},
            {sizes[1], strides[1] * steps[1]},
            {sizes[2], strides[2] * steps[2]},
            {image_count, image_stride}};
  }

  // A row for each of those pixels, and a column for each channel.
  View get_view(const Triple& sizes, const Triple& steps = {1, 1, 1}) const {
    return {data, dtype, get_pixels(sizes, steps), {{channel_count, channel_stride}}, group_stride};
  }

  void* data;
  Dtype dtype;
  int64_t image_count, channel_count, group_count;  // the channels are those of one group
  Triple sizes;
  int64_t image_stride, channel_stride, group_stride;
  Triple strides;
};

// Pixel p of the source goes to shifts + p * steps in a dense copy.
struct Embedding {
  Triple sizes, shifts, steps;
  int64_t margin;         // pixels before the first image
  int64_t channel_count;  // at least the source's
  bool is_channels_last;
  bool fills_with_zeros;  // otherwise with the lowest finite number, at which every term is 0
};

Images embed_images(Context&, const Images& source, const Embedding&);

}  // namespace kanext::cuda
