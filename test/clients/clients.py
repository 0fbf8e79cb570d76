"""Sends or receives with a Python client: clients.py <client> <send|receive> <url> <queue>"""

import json
import sys

import kombu
import pika

client, action, url, queue = sys.argv[1:]
VALUE = {"name": "Zoë €", "big": 2**60 + 1}

if client == "pika":
    channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
    channel.confirm_delivery()
    if action == "send":
        for index, charset in enumerate(["utf-8", "utf_8_sig", "cp1252", "utf-16"]):
            properties = pika.BasicProperties(content_encoding=charset, correlation_id=f"pika-{index}")
            channel.basic_publish("", queue, json.dumps(VALUE, ensure_ascii=False).encode(charset), properties)
    else:
        print(json.loads(channel.basic_get(queue, auto_ack=True)[2]) == VALUE)
else:
    with kombu.Connection(url, transport_options={"confirm_publish": True}) as connection:
        if action == "send":
            for index, compression in enumerate([None, "gzip", "zlib"]):
                connection.Producer().publish(
                    VALUE, routing_key=queue, compression=compression, correlation_id=f"kombu-{index}"
                )
        else:
            print(kombu.Queue(queue)(connection.default_channel).get(no_ack=True).payload == VALUE)
