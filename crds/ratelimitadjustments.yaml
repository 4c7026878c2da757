# Generated from the types in crds/src by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ratelimitadjustments.headgate.dev
spec:
  group: headgate.dev
  names:
    categories:
    - headgate
    kind: RateLimitAdjustment
    plural: ratelimitadjustments
    shortNames:
    - hrla
    singular: ratelimitadjustment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .spec['policy','clusterPolicy']
      name: Policy
      type: string
    - jsonPath: .spec.limit
      name: Limit
      type: string
    - jsonPath: .spec.key[0]
      name: Key
      type: string
    - jsonPath: .status.fingerprint
      name: Fingerprint
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Resets one key's usage, grants it extra for one period, or blocks it until a
          time.
        properties:
          spec:
            description: What to do to which key. Only `amount` and `until` can be edited.
            properties:
              action:
                description: "`Reset` empties the key's usage, once. `Grant` adds `amount` to a fixed window's limit. `Block` refuses the key's requests."
                enum:
                - Reset
                - Grant
                - Block
                type: string
              amount:
                description: "For `Grant`: the extra amount. Edit it to 0 to take the grant back."
                x-kubernetes-preserve-unknown-fields: true
              clusterPolicy:
                description: "In place of `policy`: the name of a ClusterRateLimitPolicy. The adjustment must then be in the operator's namespace."
                type: string
              fingerprint:
                description: "In place of `key`: the 16 hex digits that `headgate top` shows, in quotes, or `(shared)`."
                type: string
              key:
                description: >-
                  One value for each source of the limit's key, if none of them is a secret. A
                  limit with no key needs neither this nor `fingerprint`.
                items:
                  type: string
                type: array
              limit:
                description: The name of one of the policy's limits.
                type: string
              period:
                description: "For `Reset` and `Grant`: the period, in the limit's time zone, such as `2027-01`, `2027-01-06` or `2027-01-06T14:00`. Once it has ended, the adjustment does nothing."
                type: string
              policy:
                description: The name of a RateLimitPolicy in this namespace.
                type: string
              until:
                description: "For `Block`: when the block ends, such as `2027-01-06T15:00:00Z`. Deleting the object ends it too."
                type: string
            required:
            - action
            - limit
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: How far the adjustment has come.
            nullable: true
            properties:
              conditions:
                description: "`Applied`, whose message names the pods that are awaited or says what is wrong."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              fingerprint:
                description: The key's fingerprint.
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                type: integer
              phase:
                description: "`Pending` until every running pod has it, then `Applied`, and `Expired` when its time is over. `Invalid` if it cannot be applied."
                enum:
                - Pending
                - Applied
                - Expired
                - Invalid
                type: string
            required:
            - observedGeneration
            - phase
            type: object
        required:
        - spec
        title: RateLimitAdjustment
        type: object
        x-kubernetes-preserve-unknown-fields: true
    selectableFields:
    - jsonPath: .status.phase
    served: true
    storage: true
    subresources:
      status: {}
