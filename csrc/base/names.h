// What users and their files call the members of each enumeration.
#ifndef WOQ_BASE_NAMES_H_
#define WOQ_BASE_NAMES_H_

#include <woq/types.h>

#include <string>
#include <string_view>

#include "base/engine.h"
#include "contract.h"

namespace woq {

const char* name_of(DType dtype);  // also of one that is not known
const char* name_of(Isa isa);
const char* name_of(Arithmetic arithmetic);
const char* name_of(kernel::LoopOrder order);
std::string name_of(const Engine& engine);  // "<isa> <arithmetic>"

// Each refuses a name that it does not know, and lists those that `what` may have.
Format format_named(const char* what, std::string_view name);
Precision precision_named(const char* what, std::string_view name);
Isa isa_named(const char* what, std::string_view name);
kernel::LoopOrder order_named(const char* what, std::string_view name);
const Engine& engine_named(const char* what, std::string_view name);

}  // namespace woq

#endif  // WOQ_BASE_NAMES_H_
