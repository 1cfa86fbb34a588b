/* Lowers a model's layers to graph nodes, from its inputs to its outputs. */
#ifndef ENGINE_KERAS_FORWARD_H
#define ENGINE_KERAS_FORWARD_H

#include "engine/keras/network.h"

/* Starts one lowering, with the model's own problems already in `problems`. Check those before use.
 */
Lowering lowering_begin(Model *model, Graph *g, Problems *problems);

/* Finds the column for each port: by name if all are there, and otherwise by position. If neither
 * works, it gives false and notes a problem in which `what` ("inputs") stands for the ports. */
bool ports_match(Problems *problems, const char *layer, const char *what, Ports ports,
                 const char *const *names, int name_count, int *columns);

/* Takes a tensor for each of the network's inputs, and gives one for each output, or NULL. Where an
 * input's value is NULL, the layers that depend on it only have their configs checked. */
Tensor *model_forward(Model *model, Lowering *lowering, const Tensor *inputs, bool training);
/* The same for a network beside the model's own. */
Tensor *layers_forward(Model *model, Lowering *lowering, const Layer *owner, const Tensor *inputs,
                       bool training);

#endif
