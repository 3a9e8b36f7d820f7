"""The autograd engine: Variables, function nodes and the backward pass. It imports no op."""

from minigrad.engine.backprop import grad as grad
from minigrad.engine.function import Arrays as Arrays
from minigrad.engine.function import FunctionNode as FunctionNode
from minigrad.engine.function import Gradients as Gradients
from minigrad.engine.function import Indexes as Indexes
from minigrad.engine.function import Op as Op
from minigrad.engine.function import Variables as Variables
from minigrad.engine.variable import Operand as Operand
from minigrad.engine.variable import Tensor as Tensor
from minigrad.engine.variable import Variable as Variable
from minigrad.engine.variable import VariableNode as VariableNode
from minigrad.engine.variable import as_array as as_array
from minigrad.engine.variable import as_variable as as_variable
from minigrad.engine.variable import loss_scale as loss_scale
from minigrad.engine.variable import set_gradient as set_gradient
