// Runs one check of the CUDA core's host build. See ../test_cuda_core.py.
#include <string>

#include "key_checks.h"
#include "route_checks.h"
#include "sum_checks.h"

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> checks = {
      {"pool", CheckPool},         {"long bag", CheckLongBag},
      {"merge", CheckMerge},       {"spread", CheckSpread},
      {"update", CheckUpdate},     {"fill", CheckFill},
      {"route", CheckRoute},       {"index", CheckIndex},
      {"far rows", CheckFarRows},  {"non-finite", CheckNonFinite},
      {"bad id", CheckBadId},      {"launches", CheckLaunches},
      {"bad input", CheckBadInput}};
  CHECK(count == 2 && checks.count(arguments[1]));
  checks.at(arguments[1])();
  std::printf("%s passed\n", arguments[1]);
}
