apiVersion: v2
name: gateway
description: The rayfleet gateway, which sends each request to a copy that can answer it
type: application
version: 0.2.0
appVersion: 0.2.0
