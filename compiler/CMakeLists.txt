koila_layer(ir ir ON cost)
koila_layer(ops ops ON ir)
# The IR finds operators by name, in the table that the operators' files fill.
target_link_libraries(koila_ir INTERFACE koila_ops)

# What all importers share, then the importers, and load_model, which picks one.
koila_library(import_probe OBJECT import/compose/probe.cpp ON ops USES torch)
koila_layer(import_common import/context import/compose EXCEPT import/compose/probe.cpp
            ON ops USES koila_import_probe)
koila_layer(import_aten import/torch/aten ON import_common)
koila_library(import_torch STATIC import/torch ON import_aten
              USES torch nlohmann_json::nlohmann_json)
koila_layer(import import ON import_torch)
set(importers probe common aten torch)
if(KOILA_ONNX)
  koila_layer(import_onnx import/onnx EXCEPT import/onnx/model.cpp ON import_common
              USES nlohmann_json::nlohmann_json)
  koila_onnx_layer(import_proto import/onnx/model.cpp ON import_onnx)
  target_link_libraries(koila_import_onnx INTERFACE koila_import_proto)
  target_link_libraries(koila_import PUBLIC koila_import_onnx)
  list(APPEND importers onnx)
else()
  target_compile_definitions(koila_import PRIVATE KOILA_WITHOUT_ONNX)
endif()
# Importers are many and spend little time, so their code is made small and quick to compile.
foreach(importer IN LISTS importers)
  target_compile_options(koila_import_${importer} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
