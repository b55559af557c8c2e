"""The usual hand-made server: FastAPI, pandas and a pickled booster. fast_api.py PICKLE PORT"""

import pickle
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

sys.path.insert(0, str(Path(__file__).parents[1]))
booster, app = pickle.loads(Path(sys.argv[1]).read_bytes()), FastAPI()
NUMBERS = {f"I{n}": float for n in range(1, 14)}


class Rank(BaseModel):
    candidates: list[dict[str, Any]]
    top: int


@app.get("/health/ready")
async def ready() -> bool:
    return True


@app.post("/v1/rank")
async def rank(request: Rank) -> dict[str, Any]:
    frame = pd.DataFrame(request.candidates).astype(NUMBERS)
    ids = frame.pop("item_id").tolist()
    p = booster.predict(frame, 1)
    return {"items": [{"item_id": ids[n], "p": float(p[n])} for n in (-p).argsort()[: request.top]]}


uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
