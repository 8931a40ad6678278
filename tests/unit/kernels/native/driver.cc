// Runs one check of the kernels' core, without TensorFlow. See ../test_sanitizers.py.
#include <string>

#include "catch_up_checks.h"
#include "disk_checks.h"
#include "exchange_checks.h"
#include "export_checks.h"
#include "half_checks.h"
#include "interaction_checks.h"
#include "pool_checks.h"
#include "retrieval_checks.h"
#include "route_checks.h"
#include "storage_checks.h"
#include "string_key_checks.h"
#include "update_checks.h"

// Mistakes made on purpose, to show that the sanitizers are watching.
void Overrun() {
  Matrix table(4, 3, 1);
  Feature feature(1, 0, 4, 5, false);
  Floats output(3);
  ++table.count;
  kse::Pool({{table.rows(), feature.bags(), output.data()}}, Threads(1));
}

void Race() {
  Floats row(3);
  Threads(2)(2, [&](int64_t id) { kse::Uniform{0, 0, 1}.Fill(id, row.size(), row.data()); });
}

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> checks = {
      {"pool", CheckPool},           {"spread", CheckSpread},
      {"merge", CheckMerge},         {"update", CheckUpdate},
      {"route", CheckRoute},         {"index", CheckIndex},
      {"mapping", CheckMapping},     {"uniform", CheckUniform},
      {"overrun", Overrun},          {"race", Race},
      {"exchange", CheckExchange},   {"replicas", CheckReplicas},
      {"ranking", CheckRanking},     {"halves", CheckHalves},
      {"disk", CheckDisk},           {"strings", CheckStrings},
      {"retrieval", CheckRetrieval}, {"export", CheckExportRows},
      {"catch_up", CheckCatchUp},    {"interaction", CheckInteraction},
      {"columns", CheckColumns},     {"admission", CheckAdmission},
      {"eviction", CheckEviction}};
  CHECK(count == 2 && checks.count(arguments[1]));
  checks.at(arguments[1])();
  std::printf("%s passed\n", arguments[1]);
}
