"""Where durable tools reach `ChatExchange`."""

from kit.models.chat_calls import ChatExchange as ChatExchange
