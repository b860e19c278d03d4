#include "sources/records/record_source.h"

namespace fastloader::read {
namespace {

class FieldSink : public Sink {
 public:
  FieldSink(const std::vector<RecordField>& fields, const BatchRequest& request)
      : fields_(fields), request_(request) {}

  void accept(std::size_t slot, const Sample& sample, std::vector<Target>& targets) override {
    if (sample.values.size() != fields_.size()) refuse();
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      const Value& value = sample.values[i];
      const auto& chain = fields_[i].chain;
      std::byte* const output = request_.outputs[i] + slot * fields_[i].output_bytes();
      if (!chain) {
        if (value.form != Form::kBytes) refuse();
        targets.push_back({request_.arena->allocate(value.span.size, output)});
        continue;
      }
      if (!value.is_plain_array() || value.dtype != fields_[i].dtype ||
          value.shape != fields_[i].shape || value.span.size != chain->input_bytes())
        refuse();
      targets.push_back({output, chain->size() > 0 ? &*chain : nullptr});
    }
  }

 private:
  [[noreturn]] static void refuse() {
    throw mismatch("it differs from the first record in dtype or shape");
  }

  const std::vector<RecordField>& fields_;
  const BatchRequest& request_;
};

}  // namespace

std::vector<std::size_t> RecordSource::field_bytes() const {
  std::vector<std::size_t> sizes;
  for (const RecordField& field : fields_) sizes.push_back(field.output_bytes());
  return sizes;
}

void RecordSource::fill(const BatchRequest& request) {
  FieldSink sink(fields_, request);
  reader_->read(request.indices, request.pass_seed, sink, request.cancelled);
}

}  // namespace fastloader::read
