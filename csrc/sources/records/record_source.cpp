#include "sources/records/record_source.h"

namespace fastloader::read {
namespace {

class FieldSink : public Sink {
 public:
  FieldSink(const std::vector<RecordField>& fields, const std::vector<std::byte*>& outputs)
      : fields_(fields), outputs_(outputs) {}

  void accept(std::size_t slot, const Sample& sample, std::vector<Target>& targets) override {
    if (sample.values.size() != fields_.size()) refuse();
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      const Value& value = sample.values[i];
      const Chain& chain = fields_[i].chain;
      if (!value.is_plain_array() || value.dtype != fields_[i].dtype ||
          value.shape != fields_[i].shape || value.span.size != chain.input_bytes())
        refuse();
      targets.push_back(
          {outputs_[i] + slot * chain.output_bytes(), chain.size() > 0 ? &chain : nullptr});
    }
  }

 private:
  [[noreturn]] static void refuse() {
    throw mismatch("it differs from the first record in dtype or shape");
  }

  const std::vector<RecordField>& fields_;
  const std::vector<std::byte*>& outputs_;
};

}  // namespace

std::vector<std::size_t> RecordSource::field_bytes() const {
  std::vector<std::size_t> sizes;
  for (const RecordField& field : fields_) sizes.push_back(field.chain.output_bytes());
  return sizes;
}

void RecordSource::fill(const BatchRequest& request) {
  FieldSink sink(fields_, request.outputs);
  reader_->read(request.indices, request.pass_seed, sink, request.cancelled);
}

}  // namespace fastloader::read
