// Which tokens go to which expert, as route.cu leaves it for the linear kernel.
//
// Each token has `slots` experts, and pair token * slots + j stands for its j-th. An expert's list of pairs is cut
// into tiles. The order within a list varies from run to run, but no result depends on it.

struct Routing {
  int* counts;  // [experts] lengths of the lists, then the number of tiles; all 0 when a step begins
  int* pairs;   // [experts][capacity]
  int2* tiles;  // the expert, and the tile's first place in its list
  int experts, capacity, slots;
};
