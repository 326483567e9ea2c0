"""A web front end that has classifier_worker.py label images. Any of the processes can be killed under load.

cd examples
pip install fastapi uvicorn pillow transformers
python classifier_worker.py & python classifier_worker.py &
uvicorn classifier_app:app
curl --data-binary @cat.jpg localhost:8000/classify
"""

import asyncio
import io

import numpy as np
from fastapi import FastAPI, HTTPException, Request
from PIL import Image, ImageOps

import tensorbus

app = FastAPI()
classifier = tensorbus.connect(label="front end").service("classify")


def pixels_of(file: bytes) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    return np.array(ImageOps.fit(image, (224, 224)))


@app.post("/classify")
async def classify(request: Request) -> dict[str, object]:
    try:
        pixels = await asyncio.to_thread(pixels_of, await request.body())
    except OSError as error:
        raise HTTPException(400, "the body is not an image") from error
    try:
        return await classifier.acall(pixels, timeout=30, retries=1)
    except (tensorbus.Timeout, tensorbus.WorkerLost) as error:
        raise HTTPException(503, str(error)) from error
