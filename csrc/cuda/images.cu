// Pads, dilates and transposes images, so that the other kernels need no bounds checks.

#include "images.cuh"

namespace kanext::cuda {
namespace {

struct EmbeddedAxis {
  Divisor size, step;
  int shift, source_size;
  int64_t source_stride;
};

template <class Bits>
struct Copy {
  const Bits* source;
  Bits* target;
  EmbeddedAxis axes[3];
  int margin, pixel_count, channel_count, source_channel_count;
  int lane_bits;  // 2^lane_bits neighbouring threads share a pixel
  int64_t source_image_stride, source_channel_stride, source_group_stride;
  int64_t pixel_stride, channel_stride, group_stride;
  Bits fill;
};

// A thread writes kWidth channels at a time.
template <class Bits, int kWidth>
__global__ void embed_kernel(const __grid_constant__ Copy<Bits> copy) {
  const int64_t pixel = get_global_thread() >> copy.lane_bits;
  if (pixel >= copy.pixel_count) return;
  bool is_inside = pixel >= copy.margin;
  int rest = max(int(pixel) - copy.margin, 0);
  int64_t offset = blockIdx.y * copy.source_group_stride;
  KANEXT_UNROLL
  for (const EmbeddedAxis& axis : copy.axes) {
    const int position = axis.size.get_remainder(rest) - axis.shift;
    const int index = axis.step.divide(max(position, 0));
    is_inside &= position == index * axis.step.value && index < axis.source_size;
    offset += index * axis.source_stride;
    rest = axis.size.divide(rest);
  }
  offset += rest * copy.source_image_stride;

  struct alignas(sizeof(Bits) * kWidth) Vector {
    Bits values[kWidth];
  };
  Bits* const target = copy.target + pixel * copy.pixel_stride + blockIdx.y * copy.group_stride;
  const int source_channel_count = is_inside ? copy.source_channel_count : 0;
  for (int first = (threadIdx.x & ((1 << copy.lane_bits) - 1)) * kWidth; first < copy.channel_count;
       first += kWidth << copy.lane_bits) {
    Vector vector;
    KANEXT_UNROLL
    for (int n = 0; n < kWidth; ++n) {
      vector.values[n] = first + n < source_channel_count
                             ? copy.source[offset + (first + n) * copy.source_channel_stride]
                             : copy.fill;
    }
    *reinterpret_cast<Vector*>(target + first * copy.channel_stride) = vector;
  }
}

template <class Bits>
void launch_embedding(Context& context, const Images& source, const Images& target,
                      const Embedding& embedding, int64_t pixel_count, Bits lowest) {
  Copy<Bits> copy = {static_cast<const Bits*>(source.data), static_cast<Bits*>(target.data)};
  for (int n = 0; n < 3; ++n) {
    copy.axes[n] = {Divisor(embedding.sizes[n]), Divisor(embedding.steps[n]),
                    int(embedding.shifts[n]), int(source.sizes[n]), source.strides[n]};
  }
  copy.margin = embedding.margin;
  copy.pixel_count = pixel_count;
  copy.channel_count = target.channel_count;
  copy.source_channel_count = source.channel_count;
  copy.source_image_stride = source.image_stride;
  copy.source_channel_stride = source.channel_stride;
  copy.source_group_stride = source.group_stride;
  copy.pixel_stride = target.strides[0];
  copy.channel_stride = target.channel_stride;
  copy.group_stride = target.group_stride;
  copy.fill = embedding.fills_with_zeros ? 0 : lowest;

  constexpr int kWidth = kVectorBytes / sizeof(Bits);
  const bool is_vectorized = embedding.is_channels_last && copy.channel_count % kWidth == 0;
  // Two vectors fill a 32-byte sector of the target. More lanes would scatter a planar source.
  const int lane_limit = !embedding.is_channels_last ? 1 : source.channel_stride == 1 ? kWarp : 2;
  const int vector_count = copy.channel_count / (is_vectorized ? kWidth : 1);
  while (1 << copy.lane_bits < std::min(lane_limit, vector_count)) ++copy.lane_bits;
  context.launch(is_vectorized ? embed_kernel<Bits, kWidth> : embed_kernel<Bits, 1>,
                 {ceil_div(pixel_count << copy.lane_bits, kThreads), 0, int(source.group_count)},
                 copy);
}

}  // namespace

Images embed_images(Context& context, const Images& source, const Embedding& embedding) {
  const auto [width, height, depth] = embedding.sizes;
  const int64_t pixel_count = embedding.margin + source.image_count * depth * height * width;
  const int64_t all_channels = source.group_count * embedding.channel_count;
  const int64_t pixel_stride = embedding.is_channels_last ? all_channels : 1;

  Images target = source;
  target.data = context.allocate(pixel_count * all_channels * get_item_size(source.dtype));
  target.channel_count = embedding.channel_count;
  target.sizes = embedding.sizes;
  target.strides = {pixel_stride, pixel_stride * width, pixel_stride * width * height};
  target.image_stride = target.strides[2] * depth;
  target.channel_stride = embedding.is_channels_last ? 1 : pixel_count;
  target.group_stride = target.channel_stride * target.channel_count;

  auto launch = [&](auto lowest) {
    launch_embedding(context, source, target, embedding, pixel_count, lowest);
  };
  if (source.dtype == Dtype::float64) launch(uint64_t{0xffefffffffffffff});
  if (source.dtype == Dtype::float32) launch(uint32_t{0xff7fffff});
  if (source.dtype == Dtype::bfloat16) launch(uint16_t{0xff7f});
  if (source.dtype == Dtype::float16) launch(uint16_t{0xfbff});
  advance(target.data, target.dtype, embedding.margin * pixel_stride);
  return target;
}

}  // namespace kanext::cuda
