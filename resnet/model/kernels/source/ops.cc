// The kernels as TensorFlow ops. Every shape is checked here; an optional input that is absent has no elements.
#include <climits>
#include <stdexcept>

#include "convolution.h"
#include "norm.h"
#include "pool_team.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace resnet {
namespace {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorShape;

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// One run of an op.
class Call {
 public:
  explicit Call(OpKernelContext* context) : context_(context) {}

  // Of an input with four axes. Pixel numbers and sizes fit an int.
  const TensorShape& shape(int index) const {
    const TensorShape& found = context_->input(index).shape();
    require(found.dims() == 4 && found.num_elements() > 0, "needs four axes and some data, not " + found.DebugString());
    require(found.num_elements() / found.dim_size(3) <= INT_MAX && found.dim_size(3) <= INT_MAX, "too many pixels");
    return found;
  }

  const float* input(int index, const TensorShape& expected) const {
    const Tensor& tensor = context_->input(index);
    require(tensor.shape() == expected, "needs " + expected.DebugString() + ", not " + tensor.shape().DebugString());
    return tensor.flat<float>().data();
  }

  const float* optional(int index, const TensorShape& expected) const {
    return context_->input(index).NumElements() ? input(index, expected) : nullptr;
  }

  Activation activation(int index, long channels) const {
    const float* table = optional(index, {kNormRows, channels});
    return table ? activation_in(table, channels) : Activation{};
  }

  // It takes the memory of one of the `reusable` inputs, if nothing else needs that.
  float* output(int index, const TensorShape& shape, std::initializer_list<int> reusable = {}) const {
    Tensor* tensor;
    if (!context_->forward_input_or_allocate_output(reusable, index, shape, &tensor).ok()) throw std::bad_alloc();
    return tensor->flat<float>().data();
  }

  template <class Value>
  Value attribute(const char* name) const {
    Value value;
    require(tensorflow::GetNodeAttr(context_->op_kernel().def(), name, &value).ok(), name);
    return value;
  }

 private:
  OpKernelContext* context_;
};

template <void (*Run)(const Call&, Team&)>
class Op : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    try {
      PoolTeam team(context);
      Run(Call(context), team);
    } catch (const std::invalid_argument& error) {
      context->SetStatus(absl::InvalidArgumentError(error.what()));
    } catch (const std::bad_alloc&) {
      context->SetStatus(absl::ResourceExhaustedError("out of memory"));
    }
  }
};

// The three convolution ops start with the same inputs: x and the kernel.
Convolution convolution_of(const Call& call) {
  const TensorShape &x = call.shape(0), &kernel = call.shape(1);
  const auto side = [](const TensorShape& shape, int axis) { return int(shape.dim_size(axis)); };
  require(side(kernel, 0) == side(kernel, 1) && side(kernel, 0) % 2 && side(kernel, 2) == side(x, 3),
          "the kernel " + kernel.DebugString() + " must be square, odd, and fit the channels of " + x.DebugString());
  return {{side(x, 0), side(x, 1), side(x, 2)}, side(x, 3), side(kernel, 3), side(kernel, 0), call.attribute<int>("stride")};
}

TensorShape output_of(const Convolution& shape) {
  const Grid grid = shape.output();
  return {grid.batch, grid.height, grid.width, shape.filters};
}

Pixels pixels_of(const Call& call) {
  const TensorShape& x = call.shape(0);
  return {call.input(0, x), x.num_elements() / x.dim_size(3), x.dim_size(3)};
}

void run_convolve(const Call& call, Team& team) {
  const Convolution shape = convolution_of(call);
  const float* addend = call.optional(3, output_of(shape));
  convolve(team, shape, call.input(0, call.shape(0)), call.activation(2, shape.channels), call.input(1, call.shape(1)),
           addend, call.output(0, output_of(shape)));
}

void run_input_gradient(const Call& call, Team& team) {
  const Convolution shape = convolution_of(call);
  input_gradient(team, shape, call.input(1, call.shape(1)), call.input(2, output_of(shape)), call.output(0, call.shape(0)));
}

void run_kernel_gradient(const Call& call, Team& team) {
  const Convolution shape = convolution_of(call);
  kernel_gradient(team, shape, call.input(0, call.shape(0)), call.activation(2, shape.channels),
                  call.input(3, output_of(shape)), call.output(0, call.shape(1)));
}

void run_measure(const Call& call, Team& team) {
  const Pixels x = pixels_of(call);
  const TensorShape row{x.channels};
  measure(team, x, call.input(1, row), call.input(2, row), call.attribute<float>("epsilon"),
          call.output(0, {kNormRows, x.channels}), call.output(1, row), call.output(2, row));
}

void run_norm_gradient(const Call& call, Team& team) {
  const Pixels x = pixels_of(call);
  const TensorShape &shape = call.shape(0), row{x.channels};
  const float *table = call.input(1, {kNormRows, x.channels}), *d_active = call.input(2, shape);
  const float* addend = call.optional(3, shape);
  norm_gradient(team, x, table, d_active, addend, call.output(0, shape, {2}), call.output(1, row), call.output(2, row));
}

// With the instruction set in their names, the libraries of two sets can be loaded together. Python knows the shapes.
std::string named(const char* op) { return std::string("Resnet") + op + kInstructionSet; }

#define RESNET_OP(op, run)                                                                  \
  REGISTER_KERNEL_BUILDER(Name(named(op).c_str()).Device(tensorflow::DEVICE_CPU), Op<run>); \
  REGISTER_OP(named(op).c_str()).SetShapeFn(tensorflow::shape_inference::UnknownShape)

RESNET_OP("Convolve", run_convolve)
    .Input("x: float").Input("kernel: float").Input("norm: float").Input("addend: float")
    .Attr("stride: int >= 1")
    .Output("y: float");
RESNET_OP("InputGradient", run_input_gradient)
    .Input("x: float").Input("kernel: float").Input("dy: float")
    .Attr("stride: int >= 1")
    .Output("dx: float");
RESNET_OP("KernelGradient", run_kernel_gradient)
    .Input("x: float").Input("kernel: float").Input("norm: float").Input("dy: float")
    .Attr("stride: int >= 1")
    .Output("d_kernel: float");
RESNET_OP("Measure", run_measure)
    .Input("x: float").Input("gamma: float").Input("beta: float")
    .Attr("epsilon: float")
    .Output("norm: float").Output("mean: float").Output("variance: float");
RESNET_OP("NormGradient", run_norm_gradient)
    .Input("x: float").Input("norm: float").Input("d_active: float").Input("addend: float")
    .Output("dx: float").Output("d_gamma: float").Output("d_beta: float");

}  // namespace
}  // namespace resnet
