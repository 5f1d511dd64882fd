# From a Graph to a Plan. Batches are short, so that one pass is quick to change and test.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 7)
koila_layer(transform transform ON ops)
koila_layer(lower lower ON transform)
koila_layer(schedule schedule ON lower)
koila_layer(partition partition ON schedule)
koila_layer(passes . ON partition)
