#include "records/record_source.h"

namespace fastloader::records {
namespace {

class FieldSink : public Sink {
 public:
  FieldSink(const std::vector<Field>& fields, const std::vector<std::byte*>& outputs)
      : fields_(fields), outputs_(outputs) {}

  void accept(std::size_t slot, const Sample& sample, std::vector<Target>& targets) override {
    if (sample.values.size() != fields_.size()) refuse();
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      const Value& value = sample.values[i];
      const read::Converter& converter = fields_[i].converter;
      if (!value.is_plain_array() || value.dtype != fields_[i].dtype ||
          value.shape != fields_[i].shape || value.span.size != converter.input_bytes())
        refuse();
      targets.push_back({outputs_[i] + slot * converter.output_bytes(),
                         converter.is_copy() ? nullptr : &converter});
    }
  }

 private:
  [[noreturn]] static void refuse() {
    throw std::invalid_argument("a record differs from the first in dtype or shape");
  }

  const std::vector<Field>& fields_;
  const std::vector<std::byte*>& outputs_;
};

}  // namespace

std::vector<std::size_t> RecordSource::field_bytes() const {
  std::vector<std::size_t> sizes;
  for (const Field& field : fields_) sizes.push_back(field.converter.output_bytes());
  return sizes;
}

void RecordSource::fill(const BatchRequest& request) {
  FieldSink sink(fields_, request.outputs);
  reader_->read(request.indices, request.pass_seed, sink, request.cancelled);
}

}  // namespace fastloader::records
