"""Streams one chat answer with the stock OpenAI client, which never retries here: chat.py BASE_URL HOST REQUEST_JSON

It prints the member that began the answer, and then each chunk as a line of JSON, with the seconds since it asked.
"""

import json
import sys
import time

from openai import OpenAI

if __name__ == "__main__":
    client = OpenAI(base_url=sys.argv[1], api_key="none", default_headers={"Host": sys.argv[2]}, max_retries=0)
    request = json.loads(sys.argv[3])
    completions = client.chat.completions
    asked = time.monotonic()
    stream = completions.create(
        model="smol",
        messages=request["messages"],
        max_tokens=request["max_tokens"],
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    print(stream.response.headers["x-rayfleet-member"], flush=True)
    for chunk in stream:
        print(json.dumps({**chunk.to_dict(), "seconds": time.monotonic() - asked}), flush=True)
