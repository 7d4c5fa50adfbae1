// Loads and stores of whole vectors, as in vector.h, but shown to the model's observer.

template <typename V>
inline V load_seen(const void* from) {
  ::woq::model::report(::woq::model::Event::kLoad, from, sizeof(V));
  V value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <>
inline VF load<VF>(const void* from) {
  return load_seen<VF>(from);
}

template <>
inline VI load<VI>(const void* from) {
  return load_seen<VI>(from);
}

template <>
inline VU load<VU>(const void* from) {
  return load_seen<VU>(from);
}

template <>
inline void store<VF>(void* to, VF value) {
  ::woq::model::report(::woq::model::Event::kStore, to, sizeof(value));
  __builtin_memcpy(to, &value, sizeof(value));
}
