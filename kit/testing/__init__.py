"""Scripted models and a loopback model server, for the kit's tests and for yours."""

from kit.testing.chat_model import scripted_chat_model
from kit.testing.prompt import Prompt
from kit.testing.scripted import scripted_lm
from kit.testing.server import ModelServer

__all__ = ["ModelServer", "Prompt", "scripted_chat_model", "scripted_lm"]
