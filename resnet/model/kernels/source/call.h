// The inputs and outputs of one run of an op, with their shapes checked. An absent input has no elements.
#pragma once

#include <climits>
#include <stdexcept>
#include <utility>

#include "norm.h"
#include "optimizers.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace resnet {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorShape;

inline void require(bool condition, const std::string& problem) {
  if (!condition) throw std::invalid_argument(problem);
}

class Call {
 public:
  explicit Call(OpKernelContext* context) : context_(context) {}

  const TensorShape& any_shape(int index) const { return context_->input(index).shape(); }

  // The last side of an input with any number of axes.
  long channels(int index) const {
    const TensorShape& found = any_shape(index);
    require(found.dims() > 0 && found.num_elements() > 0, "needs some data, not " + found.DebugString());
    return found.dim_size(found.dims() - 1);
  }

  long rows(int index) const { return any_shape(index).num_elements() / channels(index); }

  // Of an input with four axes. Pixel numbers and sizes fit an int.
  const TensorShape& shape(int index) const {
    const TensorShape& found = any_shape(index);
    require(found.dims() == 4 && found.num_elements() > 0, "needs four axes and some data, not " + found.DebugString());
    require(found.num_elements() / found.dim_size(3) <= INT_MAX && found.dim_size(3) <= INT_MAX, "too many pixels");
    return found;
  }

  const float* input(int index, const TensorShape& expected) const {
    const Tensor& tensor = context_->input(index);
    require(tensor.shape() == expected, "needs " + expected.DebugString() + ", not " + tensor.shape().DebugString());
    return tensor.flat<float>().data();
  }

  const float* input(int index) const { return input(index, any_shape(index)); }

  const float* optional(int index, const TensorShape& expected) const {
    return context_->input(index).NumElements() ? input(index, expected) : nullptr;
  }

  Activation activation(int index, long channels) const {
    const float* table = optional(index, {kNormRows, channels});
    return table ? activation_in(table, channels) : Activation{};
  }

  float* output(int index, const TensorShape& shape) const {
    Tensor* tensor;
    if (!context_->allocate_output(index, shape, &tensor).ok()) throw std::bad_alloc();
    return tensor->flat<float>().data();
  }

  // The memory of an input that nothing else needs, if there is one.
  float* output_over(int input, int index, const TensorShape& shape) const {
    Tensor* tensor;
    if (!context_->forward_input_or_allocate_output({input}, index, shape, &tensor).ok()) throw std::bad_alloc();
    return tensor->flat<float>().data();
  }

  // A variable that is about to change; nothing else may use it meanwhile.
  // A value that a checkpoint still holds goes to `kept`, and the new one gets other memory.
  InOut variable(int index, const TensorShape& expected, Tensor& kept) const {
    tensorflow::core::RefCountPtr<tensorflow::Var> found;
    require(tensorflow::LookupResource(context_, tensorflow::HandleFromInput(context_, index), &found).ok(),
            "no variable");
    const tensorflow::mutex_lock lock(*found->mu());
    Tensor& value = *found->tensor();
    require(value.dtype() == tensorflow::DT_FLOAT && value.shape() == expected,
            "the variable does not fit its gradient");
    const float* before = value.flat<float>().data();
    if (!value.RefCountIsOne()) {
      Tensor fresh;
      if (!context_->allocate_temp(value.dtype(), expected, &fresh).ok()) throw std::bad_alloc();
      kept = std::exchange(value, fresh);
    }
    return {before, value.flat<float>().data()};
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

}  // namespace resnet
