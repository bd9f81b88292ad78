class LmcacheStore:
    pass
