// The kernels as TensorFlow ops. ops.py says what each takes and gives.
#include "attention.h"
#include "call.h"
#include "convolution.h"
#include "join.h"
#include "pooling.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow_pool.h"
#include "tokens.h"
#include "winograd.h"

namespace resnet {
namespace {

template <void (*Run)(const Call&, ThreadPool&)>
class Op : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    try {
      TensorFlowPool pool(context);
      Run(Call(context), pool);
    } catch (const std::invalid_argument& error) {
      context->SetStatus(absl::InvalidArgumentError(error.what()));
    } catch (const std::bad_alloc&) {
      context->SetStatus(absl::ResourceExhaustedError("out of memory"));
    }
  }
};

Grid grid_of(const TensorShape& x) { return {int(x.dim_size(0)), int(x.dim_size(1)), int(x.dim_size(2))}; }

TensorShape map_of(Grid grid, long channels) { return {grid.batch, grid.height, grid.width, channels}; }

TensorShape output_of(const Convolution& shape) { return map_of(shape.output(), shape.filters); }

Statistics statistics_of(const Call& call) {
  return call.attribute<bool>("is_moving") ? Statistics::kMoving : Statistics::kOfBatch;
}

Arithmetic arithmetic_of(const Call& call) {
  const auto name = call.attribute<std::string>("arithmetic");
  return name == "int8" ? Arithmetic::kInt8 : name == "bfloat16" ? Arithmetic::kBfloat16 : Arithmetic::kFloat32;
}

Convolution convolution_of(const Call& call, const TensorShape& x, const TensorShape& kernel, int stride) {
  const auto side = [&](int axis) { return int(kernel.dim_size(axis)); };
  require(
      kernel.dims() == 4 && kernel.num_elements() > 0 && side(0) == side(1) && side(0) % 2 && side(2) == x.dim_size(3),
      "the kernel " + kernel.DebugString() + " must be square, odd, and fit the channels of " + x.DebugString());
  return {grid_of(x), side(2), side(3), side(0), stride, arithmetic_of(call)};
}

// The ops of a convolution start with the same inputs: x, the kernel and the norm.
Convolution convolution_of(const Call& call) {
  return convolution_of(call, call.shape(0), call.shape(1), call.attribute<int>("stride"));
}

Form form_of(const Call& call, const Convolution& shape) {
  if (!call.attribute<bool>("winograd")) return Form::kPacked;
  require(winograd::applies(shape), "Winograd's method does not apply");
  return Form::kWinograd;
}

void run_convolve(const Call& call, ThreadPool& pool) {
  const Convolution shape = convolution_of(call);
  const bool measures = call.attribute<bool>("measures");
  float *y = call.output(0, output_of(shape)), *moments = call.output(1, {2 * measures, shape.filters});
  Moments sums(y, shape.filters);
  convolve(pool, shape, call.input(0), call.activation(2, shape.channels), {call.input(1)},
           {call.optional(3, output_of(shape)), call.optional(4, {shape.filters})}, y, measures ? &sums : nullptr);
  if (measures) sums.finish(shape.output().pixels(), moments);
}

void run_pack(const Call& call, ThreadPool& pool) {
  const Convolution shape = convolution_of(call, {1, 1, 1, call.shape(0).dim_size(2)}, call.shape(0), 1);
  const Form form = form_of(call, shape);
  pack_kernel(pool, shape, call.input(0), form, call.output(0, {kernel_floats(shape, form)}));
}

// An input that is no map is a dense layer's: its rows are taken as one line of pixels.
void run_convolve_packed(const Call& call, ThreadPool& pool) {
  TensorShape result = call.any_shape(0);
  const bool is_map = result.dims() == 4;
  const Convolution shape =
      convolution_of(call, is_map ? call.shape(0) : TensorShape{1, 1, call.rows(0), call.channels(0)},
                     call.attribute<TensorShape>("sides"), call.attribute<int>("stride"));
  require(is_map || (shape.size == 1 && shape.stride == 1 && call.rows(0) <= INT_MAX), "needs a map");
  result.set_dim(result.dims() - 1, shape.filters);
  if (is_map) result = output_of(shape);
  const Form form = form_of(call, shape);
  const auto name = call.attribute<std::string>("function");
  const Function function = name == "relu"        ? Function::kRelu
                            : name == "gelu"      ? Function::kGelu
                            : name == "gelu_tanh" ? Function::kGeluTanh
                                                  : Function::kNone;
  require(!is_gelu(function) || form != Form::kWinograd, "Winograd's method has no GELU");
  convolve(pool, shape, call.input(0), call.activation(2, shape.channels),
           {call.input(1, {kernel_floats(shape, form)}), form},
           {call.optional(3, result), call.optional(4, {shape.filters}), function}, call.output(0, result), nullptr);
}

void run_input_gradient(const Call& call, ThreadPool& pool) {
  const Convolution shape = convolution_of(call);
  const float *norm = call.optional(2, {kNormRows, shape.channels}), *addend = call.optional(4, call.shape(0));
  const float* dy = call.input(3, output_of(shape));
  const TensorShape row{norm ? shape.channels : 0};
  float* dx = addend && !norm ? call.output_over(4, 0, call.shape(0)) : call.output(0, call.shape(0));
  float *d_gamma = call.output(1, row), *d_beta = call.output(2, row);
  if (!norm) return input_gradient(pool, shape, call.input(1), dy, addend, dx, nullptr);
  NormGradient sums(dx, call.input(0), norm, shape.channels);
  input_gradient(pool, shape, call.input(1), dy, nullptr, dx, &sums);
  sums.finish(pool, shape.input.pixels(), statistics_of(call), addend, dx, d_gamma, d_beta);
}

void run_kernel_gradient(const Call& call, ThreadPool& pool) {
  const Convolution shape = convolution_of(call);
  kernel_gradient(pool, shape, call.input(0, call.shape(0)), call.activation(2, shape.channels),
                  call.input(3, output_of(shape)), call.output(0, call.shape(1)));
}

void run_norm(const Call& call, ThreadPool& pool) {
  const long channels = call.shape(0).dim_size(3), pixels = call.shape(0).num_elements() / channels;
  const float* known = call.optional(1, {2, channels});
  std::vector<float> moments(2 * channels);
  if (!known) {
    Moments sums(call.input(0, call.shape(0)), channels);
    sums.add_all(pool, pixels);
    sums.finish(pixels, moments.data());
  }
  const TensorShape row{channels};
  make_norm(known ? known : moments.data(), pixels, channels, call.input(2, row), call.input(3, row),
            call.attribute<float>("epsilon"), call.output(0, {kNormRows, channels}), call.output(1, row),
            call.output(2, row));
}

// The ops of a join start with the branch and its norm, then the shortcut and any norm of its own.
std::pair<Summand, Summand> summands_of(const Call& call) {
  const TensorShape table{kNormRows, call.channels(0)};
  return {{call.input(0), call.input(1, table)}, {call.input(2, call.shape(0)), call.optional(3, table)}};
}

void run_join(const Call& call, ThreadPool& pool) {
  const auto [branch, shortcut] = summands_of(call);
  join(pool, call.rows(0), call.channels(0), branch, shortcut, call.output_over(0, 0, call.shape(0)));
}

void run_join_gradient(const Call& call, ThreadPool& pool) {
  const auto [branch, shortcut] = summands_of(call);
  const TensorShape &map = call.shape(0), row{call.channels(0)}, other_row{shortcut.norm ? call.channels(0) : 0};
  const float *y = call.input(4, map), *dy = call.input(5, map);
  join_gradient(pool, call.rows(0), call.channels(0), branch, shortcut, statistics_of(call), y, dy,
                {call.output_over(0, 0, map), call.output(1, row), call.output(2, row)},
                {call.output_over(5, 3, map), call.output(4, other_row), call.output(5, other_row)});
}

void run_max_pool(const Call& call, ThreadPool& pool) {
  const Grid grid = grid_of(call.shape(0));
  const long channels = call.channels(0);
  max_pool(pool, grid, channels, call.input(0), call.activation(1, channels),
           call.output(0, map_of(grid.strided(2), channels)));
}

void run_max_pool_gradient(const Call& call, ThreadPool& pool) {
  const Grid grid = grid_of(call.shape(0));
  const long channels = call.channels(0);
  const float *norm = call.input(1, {kNormRows, channels}), *dy = call.input(2, map_of(grid.strided(2), channels));
  float* dx = call.output(0, call.shape(0));
  max_pool_gradient(pool, grid, channels, call.input(0), activation_in(norm, channels), dy, dx);
  NormGradient sums(dx, call.input(0), norm, channels);
  sums.add_all(pool, grid.pixels());
  sums.finish(pool, grid.pixels(), statistics_of(call), nullptr, dx, call.output(1, {channels}),
              call.output(2, {channels}));
}

LayerNorm layer_norm_of(const Call& call) {
  return {call.rows(0), call.channels(0), call.input(0), call.input(1, {call.channels(0)}),
          call.attribute<float>("epsilon")};
}

void run_layer_norm(const Call& call, ThreadPool& pool) {
  layer_norm(pool, layer_norm_of(call), call.input(2, {call.channels(0)}), call.output(0, call.any_shape(0)));
}

void run_layer_norm_gradient(const Call& call, ThreadPool& pool) {
  const TensorShape &shape = call.any_shape(0), row{call.channels(0)};
  layer_norm_gradient(pool, layer_norm_of(call), call.input(2, shape), call.output(0, shape), call.output(1, row),
                      call.output(2, row));
}

void run_gelu(const Call& call, ThreadPool& pool) {
  gelu(pool, call.any_shape(0).num_elements(), call.input(0), call.output(0, call.any_shape(0)));
}

void run_gelu_gradient(const Call& call, ThreadPool& pool) {
  const TensorShape& shape = call.any_shape(0);
  const float* dy = call.input(1, shape);
  gelu_gradient(pool, shape.num_elements(), call.input(0), dy, call.output_over(1, 0, shape));
}

Attention attention_of(const Call& call) {
  const TensorShape& qkv = call.any_shape(0);
  const int heads = call.attribute<int>("heads");
  require(qkv.dims() == 3 && call.channels(0) % (3 * heads) == 0,
          qkv.DebugString() + " is not the queries, keys and values of the heads");
  return {qkv.dim_size(0), qkv.dim_size(1), heads, call.channels(0) / (3 * heads), arithmetic_of(call)};
}

TensorShape output_of(const Attention& shape) { return {shape.batch, shape.tokens, shape.heads * shape.width}; }

void run_attention(const Call& call, ThreadPool& pool) {
  const Attention shape = attention_of(call);
  attend(pool, shape, call.input(0), call.output(0, output_of(shape)));
}

void run_attention_gradient(const Call& call, ThreadPool& pool) {
  const Attention shape = attention_of(call);
  attention_gradient(pool, shape, call.input(0), call.input(1, output_of(shape)), call.output(0, call.any_shape(0)));
}

void run_apply_adamw(const Call& call, ThreadPool& pool) {
  const TensorShape& shape = call.any_shape(3);
  const auto number = [&](int index) { return *call.input(index, {}); };
  const AdamStep step{number(4), number(5), number(6), number(7), number(8), number(9), number(10)};
  Tensor kept[3];
  apply_adamw(pool, shape.num_elements(), call.variable(0, shape, kept[0]), call.variable(1, shape, kept[1]),
              call.variable(2, shape, kept[2]), call.input(3), step);
}

void run_apply_momentum(const Call& call, ThreadPool& pool) {
  const TensorShape& shape = call.any_shape(2);
  const float *gradient = call.input(2, shape), rate = *call.input(3, {});
  const float alpha = call.attribute<float>("alpha"), momentum = call.attribute<float>("momentum");
  Tensor kept[2];
  apply_momentum(pool, shape.num_elements(), call.variable(0, shape, kept[0]), call.variable(1, shape, kept[1]),
                 gradient, alpha, momentum, rate);
}

// With the instruction set in their names, the libraries of two sets can be loaded together. Python knows the shapes.
std::string named(const char* op) { return std::string("Resnet") + op + kInstructionSet; }

constexpr char kArithmetic[] = "arithmetic: {'float32', 'bfloat16'}";
constexpr char kAnyArithmetic[] = "arithmetic: {'float32', 'bfloat16', 'int8'}";

#define RESNET_OP(op, run)                                                                  \
  REGISTER_KERNEL_BUILDER(Name(named(op).c_str()).Device(tensorflow::DEVICE_CPU), Op<run>); \
  REGISTER_OP(named(op).c_str()).SetShapeFn(tensorflow::shape_inference::UnknownShape)

// clang-format off
RESNET_OP("Convolve", run_convolve)
    .Input("x: float").Input("kernel: float").Input("norm: float").Input("addend: float").Input("bias: float")
    .Attr(kArithmetic).Attr("stride: int >= 1").Attr("measures: bool")
    .Output("y: float").Output("moments: float");
RESNET_OP("Pack", run_pack)
    .Input("kernel: float")
    .Attr(kAnyArithmetic).Attr("winograd: bool")
    .Output("packed: float");
RESNET_OP("ConvolvePacked", run_convolve_packed)
    .Input("x: float").Input("kernel: float").Input("norm: float").Input("addend: float").Input("bias: float")
    .Attr("sides: shape").Attr("stride: int >= 1").Attr("winograd: bool")
    .Attr(kAnyArithmetic).Attr("function: {'none', 'relu', 'gelu', 'gelu_tanh'}")
    .Output("y: float");
RESNET_OP("InputGradient", run_input_gradient)
    .Input("x: float").Input("kernel: float").Input("norm: float").Input("dy: float").Input("addend: float")
    .Attr(kArithmetic).Attr("stride: int >= 1").Attr("is_moving: bool")
    .Output("dx: float").Output("d_gamma: float").Output("d_beta: float");
RESNET_OP("KernelGradient", run_kernel_gradient)
    .Input("x: float").Input("kernel: float").Input("norm: float").Input("dy: float")
    .Attr(kArithmetic).Attr("stride: int >= 1")
    .Output("d_kernel: float");
RESNET_OP("Norm", run_norm)
    .Input("x: float").Input("moments: float").Input("gamma: float").Input("beta: float")
    .Attr("epsilon: float")
    .Output("norm: float").Output("mean: float").Output("variance: float");
RESNET_OP("Join", run_join)
    .Input("branch: float").Input("norm: float").Input("shortcut: float").Input("shortcut_norm: float")
    .Output("y: float");
RESNET_OP("JoinGradient", run_join_gradient)
    .Input("branch: float").Input("norm: float").Input("shortcut: float").Input("shortcut_norm: float")
    .Input("y: float").Input("dy: float")
    .Attr("is_moving: bool")
    .Output("d_branch: float").Output("d_gamma: float").Output("d_beta: float")
    .Output("d_shortcut: float").Output("d_shortcut_gamma: float").Output("d_shortcut_beta: float");
RESNET_OP("MaxPool", run_max_pool)
    .Input("x: float").Input("norm: float")
    .Output("y: float");
RESNET_OP("MaxPoolGradient", run_max_pool_gradient)
    .Input("x: float").Input("norm: float").Input("dy: float")
    .Attr("is_moving: bool")
    .Output("dx: float").Output("d_gamma: float").Output("d_beta: float");
RESNET_OP("LayerNorm", run_layer_norm)
    .Input("x: float").Input("gamma: float").Input("beta: float")
    .Attr("epsilon: float")
    .Output("y: float");
RESNET_OP("LayerNormGradient", run_layer_norm_gradient)
    .Input("x: float").Input("gamma: float").Input("dy: float")
    .Attr("epsilon: float")
    .Output("dx: float").Output("d_gamma: float").Output("d_beta: float");
RESNET_OP("Gelu", run_gelu)
    .Input("x: float")
    .Output("y: float");
RESNET_OP("GeluGradient", run_gelu_gradient)
    .Input("x: float").Input("dy: float")
    .Output("dx: float");
RESNET_OP("Attention", run_attention)
    .Input("qkv: float")
    .Attr(kArithmetic).Attr("heads: int >= 1")
    .Output("y: float");
RESNET_OP("AttentionGradient", run_attention_gradient)
    .Input("qkv: float").Input("dy: float")
    .Attr(kArithmetic).Attr("heads: int >= 1")
    .Output("d_qkv: float");
RESNET_OP("ApplyAdamw", run_apply_adamw)
    .Input("weights: resource").Input("mean: resource").Input("square: resource").Input("gradient: float")
    .Input("kept: float").Input("lr: float").Input("beta1: float").Input("beta2: float")
    .Input("beta1_power: float").Input("beta2_power: float").Input("epsilon: float");
RESNET_OP("ApplyMomentum", run_apply_momentum)
    .Input("weights: resource").Input("velocity: resource").Input("gradient: float").Input("rate: float")
    .Attr("alpha: float").Attr("momentum: float");
// clang-format on

}  // namespace
}  // namespace resnet
